"""`halograph tune`: the search for a job's best settings. Start with `flow.py`."""
