"""What the tasks on edges need beside embeddings: the head, and the known labels around each end."""
