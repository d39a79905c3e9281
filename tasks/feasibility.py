"""Refuses a job that no plan could run on these workers, by arithmetic alone and before anything is timed or built."""

from collections.abc import Sequence

import numpy as np

from halograph.storage.errors import InputError
from halograph.storage.settings.fields import size_text
from halograph.storage.settings.job import Job
from halograph.storage.settings.site import Site
from halograph.tasks.cluster.connection import Cluster, Member
from halograph.tasks.cluster.hardware import dgl_problem
from halograph.trainer.cost.memory import VECTOR_COPIES, fixed_bytes
from halograph.trainer.cost.workload import Workload


def device_memory(site: Site, members: Sequence[Member]) -> dict[str, int]:
    """The most that each worker can have for tensors, by name. The profile may find less of a GPU's memory free."""
    return _capped(site, {member.name: member.gpu_bytes or member.memory_bytes for member in members})


def check_memory(
    job: Job, workload: Workload, counts: int | Sequence[int], site: Site, members: Sequence[Member]
) -> None:
    """By what even a perfect mapping would hold. A job that passes may still be refused by its plan.

    `counts` has the number of nodes, or in a typed graph that of each type.
    """
    by_type = np.atleast_1d(counts)
    nodes, with_vectors = int(by_type.sum()), int(by_type @ workload.vector_types)
    if site.profile:
        declared = site.profile.cluster().workers
        memory = _capped(site, {worker.name: worker.memory_bytes for worker in declared})
    else:
        memory = device_memory(site, members)
    fixed, largest = fixed_bytes(workload), max(memory, key=memory.__getitem__)
    if fixed > memory[largest]:
        raise InputError(
            f"The model does not fit. Every worker needs {size_text(fixed)} for its {workload.parameters:,} weights "
            f"with their gradients and optimiser state, and the largest worker, {largest}, has "
            f"{size_text(memory[largest])}. {_advice_on_weights(workload)}, or give the workers more memory."
        )
    room = sum(max(size - fixed, 0) for size in memory.values())
    vectors = with_vectors * VECTOR_COPIES * workload.vector_bytes
    if vectors > room:
        raise InputError(
            f"The learned vectors do not fit. Those of {with_vectors:,} nodes take {size_text(vectors)} with their "
            f"optimiser state, and the workers have {size_text(room)} beside the model. To make room, add workers or "
            f"memory, or set {vector_key(workload)} below {workload.inputs.vector_width:,}."
        )
    if job.mode == "sampled":
        return  # features that do not fit are left in host memory or in files
    hidden = workload.is_typed * workload.model.width + sum(x.outputs for x in workload.layers[:-1] if not x.weightless)
    needed = int(by_type @ workload.feature_bytes) + nodes * hidden * workload.element_bytes + vectors
    if needed > room:
        raise InputError(
            f"The graph does not fit. The {'learned vectors, ' * bool(vectors)}features and hidden rows of its "
            f"{nodes:,} nodes take {size_text(needed)}, and the workers have {size_text(room)} beside the model: "
            f"worker {largest} has {size_text(memory[largest])} in all. To make room, add workers or memory, set "
            "train.mode to sampled, lower model.hidden, or lower train.precision."
        )


def check_backend(job: Job, cluster: Cluster) -> None:
    for member in cluster.members if job.train.backend == "dgl" else ():
        if problem := cluster.call(member.address, dgl_problem, member.worker.device):
            raise InputError(
                f"train.backend is dgl, but worker {member.name} {problem}. "
                "Leave out train.backend, or install a DGL there that suits its device; PyPI's is for CPUs only."
            )


def vector_key(workload: Workload) -> str:
    """Where a job sets the width of its learned vectors."""
    return "the node types' embedding" if len(workload.feature_widths) > 1 else "data.nodes.embedding"


def _capped(site: Site, memory: dict[str, int]) -> dict[str, int]:
    caps = site.memory_caps(list(memory))
    return {name: min(size, caps.get(name, size)) for name, size in memory.items()}


def _advice_on_weights(workload: Workload) -> str:
    if workload.is_shallow:
        return f"Its embeddings are {workload.outputs:,} wide: lower model.hidden or {vector_key(workload)}"
    widest = max(workload.layers, key=lambda layer: layer.parameters)
    if workload.encoder_parameters > widest.parameters:
        return f"Its encoders take {sum(workload.feature_widths):,} features: use fewer, or lower model.hidden"
    advice = [f"lower model.hidden from {workload.model.hidden:,}"] * (len(workload.layers) > 1 or workload.is_typed)
    advice += [f"use fewer than {workload.features:,} features"] * widest.first
    return f"Its largest layer is {widest.inputs:,} by {widest.outputs:,}: {' or '.join(advice)}"
