"""Makes the default group behave as NCCL's: it takes tensors on the device only, and the host never waits for it.

gloo carries the bytes.
"""

import torch.distributed as dist
from torch import Tensor

from support.stand_in import operators


def _carried(tensor):
    if tensor.is_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return operators.used(tensor, writes=True)


def _is_default(group):
    return group is None or group is dist.group.WORLD


def _on_the_device(collective):
    def call(*arguments, group=None, **options):
        if _is_default(group):
            operators.launch()
            arguments = [_carried(value) if isinstance(value, Tensor) else value for value in arguments]
        return collective(*arguments, group=group, **options)

    return call


def install():
    start, get_backend, post = dist.init_process_group, dist.get_backend, dist.batch_isend_irecv

    def batch_isend_irecv(operations):
        for operation in operations:
            if _is_default(operation.group):
                operators.launch()
                operation.tensor = _carried(operation.tensor)
        return post(operations)

    dist.init_process_group = lambda backend, *arguments, **options: start("gloo", *arguments, **options)
    dist.get_backend = lambda group=None: "nccl" if _is_default(group) else get_backend(group)
    dist.batch_isend_irecv = batch_isend_irecv
    for name in ("all_reduce", "all_to_all_single", "broadcast"):
        setattr(dist, name, _on_the_device(getattr(dist, name)))
