"""Every input format, read as batches of Arrow columns. `tables.open_tables` is the way in."""
