"""A stage's tasks write files, so one that has finished must never run again."""

import distributed

from halograph.tasks.cluster.scheduler import Scheduler
from halograph.tasks.cluster.worker import RESOURCE
from support.cli import wait_until


def test_dask_forgets_a_finished_task_even_while_its_future_is_kept():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, resources={RESOURCE: 1}, **options) as cluster:
        scheduler = Scheduler(cluster.scheduler_address, None)
        try:
            kept = [scheduler.pool.submit(abs, -number) for number in range(3)]
            assert [future.result() for future in kept] == [0, 1, 2]
            wait_until(lambda: not cluster.scheduler.tasks, 20)
        finally:
            scheduler.close()
