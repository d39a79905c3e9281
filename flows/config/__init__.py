"""Job and site files: reading them, and writing a first one."""
