"""Real ranks on loopback, forked from a server that has imported torch already, so that a group starts in no time."""

import multiprocessing
import sys
import tempfile
import traceback
from datetime import timedelta

import cloudpickle

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["halograph.trainer.work", "torch._dynamo", "pandas", "pytest"])


def on_ranks(size, function, *arguments, set_up=None, timeout=120):
    """`function(transport, *arguments)` on each of `size` ranks; their results in rank order.

    `set_up(rank)` gives a rank's device and the name of its collectives. Without it they are the CPU and gloo.
    """
    if not function.__module__.startswith(("halograph", "support")):
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])  # test modules cannot be imported
    work, results = cloudpickle.dumps((set_up, function, arguments)), _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [_CONTEXT.Process(target=_rank, args=(rank, size, folder, work, results)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            found = {}
            while len(found) < size:
                rank, value, error = results.get(timeout=timeout)
                assert error is None, f"rank {rank} raised:\n{error}"
                found[rank] = cloudpickle.loads(value)
            return [found[rank] for rank in range(size)]
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _rank(rank, size, folder, work, results):
    import os

    import torch
    import torch.distributed as dist

    from halograph.trainer.distributed.transport import Transport
    from halograph.trainer.events import Events

    try:
        torch.set_num_threads(1)
        set_up, function, arguments = cloudpickle.loads(work)
        device, collectives = set_up(rank) if set_up else (torch.device("cpu"), "gloo")
        if size > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            meeting = f"file://{folder}/store"
            dist.init_process_group(collectives, meeting, timedelta(seconds=100), size, rank)
        transport = Transport(device, Events())
        value = function(transport, *arguments)
        transport.barrier()
        results.put((rank, cloudpickle.dumps(value), None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))
