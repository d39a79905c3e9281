"""Full-graph training: one step an epoch, with halo rows exchanged at each layer."""
