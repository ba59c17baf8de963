"""From files or a hub dataset to batches: sources, then text or records, encoding, shards and batches."""
