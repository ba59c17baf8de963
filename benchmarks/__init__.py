"""Time the ops beside flash-linear-attention, the peer, on one GPU."""
