"""Time the ops, layers and models beside flash-linear-attention, the peer, on one GPU."""
