"""One file a stage: call the task, record what it found, and return a typed result."""
