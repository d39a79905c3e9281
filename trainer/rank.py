"""A rank's process: `python -m halograph.trainer.rank REQUEST.json`, started by a Dask worker or by `torchrun`."""

import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halograph.trainer.events import Events

if TYPE_CHECKING:
    from halograph.trainer.distributed.transport import Transport
    from halograph.trainer.requests import Launch

# The supervisor finds a stuck group and names the rank at fault; the collectives' own limit is only a backstop.
TIMEOUT_MARGIN_SECONDS = 60


def main() -> None:
    descriptor = os.environ.get("HALOGRAPH_EVENTS_FD")
    events = Events(os.fdopen(int(descriptor), "w") if descriptor else sys.stdout)
    if descriptor:
        events.start_heartbeat()  # before torch is imported, which takes seconds
    status = 0
    try:
        from halograph.trainer.requests import Launch

        launch = Launch.from_json(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
        sys.path += launch.code_paths  # last, so that they shadow nothing
        transport = _join(launch, events)
        _report_warnings(events)
        result = launch.request.carry_out(transport)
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


def _join(launch: "Launch", events: Events) -> "Transport":
    import torch
    import torch.distributed as dist

    from halograph.kernels.backend import is_gpu
    from halograph.trainer.device import make_current
    from halograph.trainer.distributed.transport import PeerLost, Transport

    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    device = torch.device(os.environ.get("HALOGRAPH_DEVICE", own_gpu))
    make_current(device)
    timeout = timedelta(seconds=launch.timeout + TIMEOUT_MARGIN_SECONDS)
    if size > 1:
        backend = launch.collectives or ("nccl" if is_gpu(device) else "gloo")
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


if __name__ == "__main__":
    main()
