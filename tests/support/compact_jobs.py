"""Jobs whose features have a compact form."""

import numpy as np
import pyarrow as pa
import yaml

from support.jobs import change_nodes, write_job
from support.tables import change_table, read_table, write_shop

NODES = 240


def words(rows, width=600, share=0.02, seed=0):
    """Flags, with one row that has none and one that has only the last."""
    flags = np.random.default_rng(seed).random((rows, width)) < share
    flags[:2] = False
    flags[1, -1] = True
    return flags.astype(np.float32)


def columns_of(kind):
    """The feature columns of a table of this kind."""
    draw, gaps = np.random.default_rng(1), np.arange(NODES) % 11 == 5
    if kind == "mixed":
        sentences = [" ".join(f"word{x}" for x in draw.integers(300, size=draw.integers(6))) for _ in range(NODES)]
        return {
            "features": pa.array(draw.normal(size=NODES), mask=gaps),
            "town": pa.array([f"town{x}" for x in draw.integers(60, size=NODES)], mask=np.roll(gaps, 1)),
            "rooms": draw.integers(-2, 5, NODES),
            "rented": draw.integers(2, size=NODES),
            "bio": sentences,
        }
    rows = {
        "words": words(NODES),
        "bits": words(NODES, 45, 0.4),
        "counts": words(NODES) * draw.integers(1, 4, (NODES, 600)),
        "levels": draw.integers(-3, 4, (NODES, 40)),
        "constants": np.column_stack([words(NODES), np.ones(NODES), np.full(NODES, -2.5)]),
    }[kind]
    return {"features": list(rows.astype(np.float32))}


def write_compact_job(folder, kind, **sections):
    job_file = write_job(folder, nodes=NODES, **sections)
    change_nodes(job_file, **columns_of(kind))
    if kind == "mixed":
        job = yaml.safe_load(job_file.read_text())
        job["data"]["nodes"] |= {"features": ["features", "town", "rooms", "rented"], "text": ["bio"]}
        job_file.write_text(yaml.safe_dump(job))
    return job_file


def write_wordy_shop(folder, **options):
    """The shop with words for its items. Its other types stay dense, and one has no features."""
    job_file = write_shop(folder, **options)
    change_table(job_file, "items", words=list(words(len(read_table(job_file, "items")))))
    return job_file
