"""Which rank owns which node."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halograph.storage.stages import read_manifest

OWNER = "owner.npy"


@dataclass(frozen=True)
class Mapping:
    owner: NDArray[np.int32]  # [nodes] the rank of each node, by stored index
    shares: tuple[float, ...]  # [ranks] the fraction of the nodes that each rank was meant to get

    @property
    def num_parts(self) -> int:
        return len(self.shares)

    @classmethod
    def open(cls, folder: Path) -> Self:
        shares = tuple(read_manifest(folder)["shares"])
        return cls(np.load(folder / OWNER, mmap_mode="r"), shares)
