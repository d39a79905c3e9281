"""How each kind of column becomes model input. `storage/transform.py` puts the columns side by side."""
