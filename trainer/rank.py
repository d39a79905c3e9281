"""A rank's process: `python -m halograph.trainer.rank REQUEST.json`, started by a Dask worker or by `torchrun`."""

import json
import os
import pkgutil
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halograph.trainer.events import Events

if TYPE_CHECKING:
    from halograph.trainer.distributed.transport import Transport

# The supervisor finds a stuck group and names the rank at fault; the collectives' own limit is only a backstop.
TIMEOUT_MARGIN_SECONDS = 60


def main() -> None:
    descriptor = os.environ.get("HALOGRAPH_EVENTS_FD")
    events = Events(os.fdopen(int(descriptor), "w") if descriptor else sys.stdout)
    if descriptor:
        events.start_heartbeat()  # before torch is imported, which takes seconds
    status = 0
    try:
        request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
        sys.path += request.get("code_paths", [])  # last, so that they shadow nothing
        transport = _join(request, events)
        _report_warnings(events)
        result = _act(request, transport)
        transport.barrier()  # nobody closes a socket that a peer is still reading
        events.send("result", result=result)
    except BaseException as error:
        status = 1
        events.send("error", type=type(error).__name__, message=str(error), traceback=traceback.format_exc())
        traceback.print_exc()
    finally:
        # Not `sys.exit`: tearing down a broken process group can block for its whole timeout.
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)


def _join(request: dict[str, Any], events: Events) -> "Transport":
    import torch
    import torch.distributed as dist

    from halograph.trainer.distributed.transport import PeerLost, Transport

    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    device = torch.device(os.environ.get("HALOGRAPH_DEVICE", own_gpu))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=request.get("timeout", 600) + TIMEOUT_MARGIN_SECONDS)
    if size > 1:
        backend = request.get("collectives") or ("nccl" if device.type == "cuda" else "gloo")
        try:
            with events.waiting():
                dist.init_process_group(
                    backend, store=_store(rank, timeout), rank=rank, world_size=size, timeout=timeout
                )
        except RuntimeError as error:
            raise PeerLost(f"could not join the other ranks: {error}") from error
    return Transport(device, events, timeout=timeout)


def _store(rank: int, timeout: timedelta) -> Any:
    """Where the ranks meet: a socket that rank 0 inherits already bound, or None for `torchrun`'s own."""
    from torch.distributed import TCPStore

    if "HALOGRAPH_STORE" not in os.environ:
        return None
    host, _, port = os.environ["HALOGRAPH_STORE"].rpartition(":")
    # Left to bind for itself, the store would listen on every interface.
    listener = int(os.environ["HALOGRAPH_STORE_FD"]) if rank == 0 else None
    return TCPStore(
        host, int(port), is_master=rank == 0, timeout=timeout, wait_for_workers=False, master_listen_fd=listener
    )


def _report_warnings(events: Events) -> None:
    """Pass on what the kernels warn of, such as a fallback; other libraries' warnings stay in the rank's log."""
    show = warnings.showwarning

    def report(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if category.__module__.startswith("halograph."):
            events.send("warning", message=str(message))
        show(message, category, *where, **more)

    warnings.showwarning = report


def _act(request: dict[str, Any], transport: "Transport") -> dict[str, Any]:
    if "assignment" in request:
        from halograph.storage.assignment import Assignment
        from halograph.trainer.work import carry_out

        result = carry_out(Assignment.from_json(request["assignment"]), transport)
        return result if transport.rank == 0 else {}
    if "function" in request:  # `module:name`; a benchmark keeps one group of ranks for many runs this way
        return dict(pkgutil.resolve_name(request["function"])(request, transport))
    if "self_check" in request:
        from halograph.trainer.measure.self_check import self_check

        return self_check(transport)

    import numpy as np

    from halograph.trainer.cost.workload import Workload
    from halograph.trainer.measure.compute_probe import Timer, measure_orderings, measure_worker
    from halograph.trainer.measure.link_probe import measure_links

    timer = Timer(Workload.from_json(request["workload"]), transport.device)
    if "orders" in request:
        orders = {method: np.load(path) for method, path in request["orders"].items()}
        return measure_orderings(timer, Path(request["graph"]), orders)
    return measure_worker(timer, transport, request["machines"]) | measure_links(transport)


if __name__ == "__main__":
    main()
