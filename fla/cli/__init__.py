"""What the commands share: their flags, the files that a user imports, and writes that survive a kill."""
