"""From files or a hub dataset to batches: entries, sources, their readers, encoding, shards, batches and the mix."""
