"""Edge tables whose rows matter one by one: those of the pair tasks, and those with features or a relation.

One process holds a few numbers for each row. Features go from the workers to the stage, as those of nodes do.
"""
