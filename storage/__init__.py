"""Stored formats, atomic publishing, and the types that the other packages share."""
