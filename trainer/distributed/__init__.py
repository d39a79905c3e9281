"""A rank's part of the graph, and how rows and sums travel between ranks."""
