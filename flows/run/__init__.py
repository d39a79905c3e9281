"""Opening and closing a run; its request, workspace and result."""
