"""Sets up a sampled rank's features as the cache plan says."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from halograph.storage.cache_plan import RankCache
from halograph.storage.model import ModelCard
from halograph.trainer.distributed.features import load_features, type_index
from halograph.trainer.distributed.part import Part
from halograph.trainer.distributed.type_index import Ownership
from halograph.trainer.features.formats import row_formats
from halograph.trainer.features.tables import maps_rows
from halograph.trainer.sampled.cache.policy import CachePolicy
from halograph.trainer.sampled.cache.store import FeatureStore
from halograph.trainer.sampled.cache.typed_store import TypedStore


@dataclass(frozen=True, eq=False)
class FeatureCache:
    store: FeatureStore | TypedStore  # a `FeatureTable`
    policy: CachePolicy
    plan: RankCache

    @classmethod
    def load(cls, part: Part, card: ModelCard) -> Self:
        rank, cache, index = part.transport.rank, part.cache, type_index(part, card)
        plan = cache.ranks[rank] if cache else RankCache.none(part.transport.size)
        formats = row_formats(part, card)
        if formats[0].stored_dtype == torch.uint8:  # compact rows have no rounded form
            plan = replace(plan, rounded=(False,) * part.transport.size)
        value = cache.value(rank) if cache else np.zeros(part.topology.num_nodes, np.float32)
        policy = CachePolicy(cache.policy if cache else "none", plan, value, part.bounds, index)
        hottest = cache.hottest(rank) if cache and part.spills else part.owned[:0] if maps_rows(part) else part.owned
        if index is None:
            load = partial(load_features, part, formats[0], None, 0)
            return cls(FeatureStore(part, load, plan, hottest, formats[0]), policy, plan)
        stores = []
        for kind, places in enumerate(index.split(hottest)):
            load = partial(load_features, part, formats[kind], index, kind)
            numbers, ownership = index.numbers[hottest[places]], Ownership(index.bounds[kind], rank)
            stores.append(FeatureStore(part, load, plan.of_type(kind), numbers, formats[kind], ownership))
        return cls(TypedStore(part, index, stores), policy, plan)
