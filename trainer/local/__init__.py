"""A few nodes in one process, from their neighbourhoods in the stored graph: their scores, and what is behind one."""
