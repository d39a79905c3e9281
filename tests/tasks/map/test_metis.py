import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from halograph.storage.errors import RunError
from halograph.tasks.map.adjacency import Adjacency
from halograph.tasks.map.metis import metis

# 5,000 parts of a graph without structure keep METIS busy for far longer than these tests wait.
LONG_CALL = """
import sys
from pathlib import Path
import numpy as np
from scipy import sparse
from halograph.tasks.map.adjacency import Adjacency
from halograph.tasks.map.metis import metis

n = 200_000
matrix = sparse.csr_array((np.ones(10 * n), np.random.default_rng(0).integers(0, n, (2, 10 * n))), (n, n))
matrix = matrix + matrix.T
metis(Adjacency(matrix.indptr, matrix.indices), np.ones(n, np.int64), np.ones(5000), Path(sys.argv[1]))
"""


def wait_for(find, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def metis_child(parent, scratch):
    def find():
        for child in parent.children():
            if any(word.startswith(f"{scratch}/") for word in child.cmdline()):
                return child

    return wait_for(find)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_metis_is_an_error_that_says_so(tmp_path):
    graph = Adjacency(np.zeros(101, np.int64), np.zeros(0, np.int32))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(metis, graph, np.ones(100, np.int64), np.ones(2), tmp_path)
        metis_child(psutil.Process(), tmp_path).kill()
        with pytest.raises(RunError, match=r"METIS failed on 100 nodes.*Killed.*memory"):
            call.result()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_metis_dies_with_its_parent(tmp_path):
    with subprocess.Popen([sys.executable, "-c", LONG_CALL, tmp_path]) as parent:
        try:
            child = metis_child(psutil.Process(parent.pid), tmp_path)
            wait_for(lambda: any("pymetis" in region.path for region in child.memory_maps()))
        finally:
            parent.kill()
    try:
        wait_for(lambda: has_ended(child), seconds=2)
    finally:
        if not has_ended(child):
            child.kill()
