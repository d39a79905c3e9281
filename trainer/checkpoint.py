"""All that training needs to continue. No generator state is among it, as every draw is a hash of its step."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from halograph.storage.checkpoints import RECORD, SHARDS, write_checkpoint, write_shard
from halograph.storage.formats import check_format, format_version
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.model.model import Model
from halograph.trainer.optimiser import Optimiser


@dataclass
class Progress:
    history: list[dict[str, Any]] = field(default_factory=list)  # one record for each finished epoch
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(folder: Path, model: Model, optimiser: Optimiser, progress: Progress, transport: Transport) -> None:
    """Rank 0 writes it. With learned vectors it is a collective, as each rank first writes a shard of those."""
    shards: list[str] = []
    if optimiser.vectors:
        name = write_shard(folder, len(progress.history), optimiser.vectors.save)
        shards = bytes(transport.gather(torch.tensor(list(f"{name} ".encode()))).tolist()).decode().split()
    if transport.rank:
        return
    groups = {"model": model.weights(), "best": progress.best_weights}
    groups |= {f"adam.{index}": state for index, state in optimiser.adam.state_dict()["state"].items()}
    tensors = {f"{group}/{name}": t.cpu().contiguous() for group, named in groups.items() for name, t in named.items()}
    record = {
        "format_version": format_version("checkpoint"),
        "history": progress.history,
        "best_epoch": progress.best_epoch,
        "scaler": optimiser.scaler.state_dict(),
        SHARDS: shards,
    }
    write_checkpoint(folder, len(progress.history), safetensors.torch.save(tensors, {RECORD: json.dumps(record)}))


def restore_checkpoint(path: Path, model: Model, optimiser: Optimiser) -> Progress:
    groups: dict[str, dict[str, Tensor]] = {}
    with safetensors.safe_open(path, "pt") as stored:
        record = json.loads(stored.metadata()[RECORD])
        check_format("checkpoint", record, path)
        for key in stored.keys():  # noqa: SIM118 (the handle is not iterable)
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = stored.get_tensor(key).clone()
    model.module.load_state_dict(groups.pop("model"))
    best_weights = groups.pop("best")
    moments = {int(group.removeprefix("adam.")): state for group, state in groups.items()}
    optimiser.adam.load_state_dict({"state": moments})
    optimiser.scaler.load_state_dict(record["scaler"])
    if optimiser.vectors:
        optimiser.vectors.restore(path.with_name(name) for name in record[SHARDS])
    return Progress(record["history"], record["best_epoch"], best_weights)
