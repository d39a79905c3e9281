"""The shop with items whose rows are far wider than those of its many orders."""

import numpy as np

from support.tables import change_table, read_table, write_shop


def write_wide_shop(folder, width=200, **options):
    job_file = write_shop(folder, **options)
    looks = np.random.default_rng(0).normal(size=(len(read_table(job_file, "items")), width)).astype(np.float32)
    change_table(job_file, "items", looks=list(looks))
    return job_file
