"""How much memory a rank needs for certain. A plan that exceeds it is refused; one within it may still run out."""

from halograph.storage.settings import Job

ELEMENT_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


def row_bytes(job: Job, width: int) -> int:
    return width * ELEMENT_BYTES[job.train.precision]


def least_bytes(job: Job, in_features: int, nodes: int, edges: int, halo_rows: int) -> int:
    """The tensors that a rank with this part holds at once, its cache aside."""
    features = row_bytes(job, in_features)
    hidden = row_bytes(job, job.model.hidden * job.model.heads)
    if job.train.mode == "sampled":
        # Validation holds two layers' rows for the owned nodes.
        return nodes * (features + min(2, job.model.layers - 1) * hidden)
    copies = 2 if job.model.dropout else 1  # each layer's input, before and after dropout
    inputs = (nodes + halo_rows) * (features + (job.model.layers - 1) * hidden)
    return copies * inputs + edges * 8  # a 32-bit index for each edge, in both directions
