"""Keeps a sampled rank fed: one thread samples, a second fetches, and the caller computes.

    sampling   ... t + depth + window      sampling is deterministic, so the cache can know these steps
    fetching   ... t + depth
    computing  t

Work is only ever started when the caller takes a step. That bounds both queues, and leaves all ranks with the same
number of fetches wherever training stops. For a GPU, both threads leave their results in pinned memory, and the caller
starts the copies. It is a step ahead of the GPU, so they arrive while the step before is being computed.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halograph.kernels import Graph
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import make_current
from halograph.trainer.distributed.features import Features
from halograph.trainer.distributed.part import Part
from halograph.trainer.examples.base import Batch
from halograph.trainer.sampled.cache.directory import MOST_AHEAD, Change, Rule
from halograph.trainer.sampled.cache.embeddings import Reuse
from halograph.trainer.sampled.cache.feature_cache import FeatureCache
from halograph.trainer.sampled.cache.tuning import Stall
from halograph.trainer.sampled.cache.typed_store import TypedStore
from halograph.trainer.sampled.fetcher import FeatureFetcher, FetchedRows, TypedFetcher
from halograph.trainer.sampled.sampler import Block

WINDOW_BYTES = 128 << 20  # of host memory, for the samples of coming steps


@dataclass(frozen=True, eq=False)
class Sample:
    batch: Batch
    blocks: list[Block]
    nodes: NDArray[np.int32]  # the distinct nodes whose features and vectors the step needs
    places: NDArray[np.integer] | None  # in `nodes`, of each of the first block's nodes; None if they are those
    remote: NDArray[np.intp]  # `remote_places` of `nodes`
    reuse: Reuse | None

    @property
    def remote_nodes(self) -> NDArray[np.int32]:
        return self.nodes[self.remote]


@dataclass(frozen=True, eq=False)
class _Fetch:
    rule: Rule
    change: Change
    fetched: FetchedRows
    choosing_seconds: float
    decisions: list[str]


def window_for(sample: Sample) -> int:
    """How many steps to look ahead, if they are of this one's size."""
    size = sum(8 * block.sources.size + 24 * block.nodes.size for block in sample.blocks)
    size += sum(value.nbytes for value in vars(sample.batch).values() if isinstance(value, np.ndarray))
    return int(np.clip(WINDOW_BYTES // (size + 1), 2, MOST_AHEAD))


class Prefetcher:
    def __init__(
        self,
        part: Part,
        workload: Workload,
        sample: Callable[[int], Sample],
        steps: range,
        cache: FeatureCache,
        depth: int = FETCH_DEPTH,
    ) -> None:
        """`sample` is called for each of `steps` in turn, on another thread. A collective."""
        store, policy, rounded = cache.store, cache.policy, cache.plan.rounded
        self._part, self._sample, self._steps, self._store = part, sample, steps, store
        self._workload, self._policy, self._depth = workload, policy, depth
        self._sampling = ThreadPoolExecutor(1, "sample", make_current, (part.device,))
        self._fetching = ThreadPoolExecutor(1, "fetch", make_current, (part.device,))
        # A thread waits for each peer, as nothing else tells which of them was slow.
        self._waiters = ThreadPoolExecutor(part.transport.size, "arrival")
        self._fetcher: FeatureFetcher | TypedFetcher
        if isinstance(store, TypedStore):
            self._fetcher = TypedFetcher(part, store.index, store.served, rounded, self._waiters)
        else:
            self._fetcher = FeatureFetcher(part, store.served, rounded, self._waiters)
        self._samples = {steps.start: self._sampling.submit(sample, steps.start)}
        self._window = window_for(self._samples[steps.start].result()) if policy.looks_ahead else 0
        self._under_way: deque[tuple[Future[Callable[[], list[Graph]]], Future[_Fetch]]] = deque()
        self._stalls: deque[Stall] = deque()
        self._taken = self._announced = steps.start
        self._taken_at = time.perf_counter()

    def take(self, step: int) -> tuple[Sample, list[Graph], Features]:
        """A step's sample, its blocks as graphs, and the features of its `nodes`."""
        if step != self._taken or step not in self._steps:
            raise ValueError(f"step {step} was asked for, but the next of {self._steps} is {self._taken}")
        part = self._part
        self._start_work()
        building, fetching = self._under_way.popleft()
        with part.meter.phase("sample"):
            upload_blocks = building.result()
            graphs = upload_blocks()
            sample = self._samples.pop(step).result()
        with part.meter.phase("fetch"):
            began = time.perf_counter()
            with part.transport.events.waiting():
                delivery = fetching.result()
            change, staged = delivery.change, delivery.fetched.rows
            rows = part.copies.upload(staged) if len(staged) else staged
            features = self._store.take(sample.nodes, sample.remote, change.missed, rows)
            arrived = time.perf_counter()
            self._store.keep(sample.remote_nodes[change.missed], change.slots, change.kept, rows, staged)
        now = time.perf_counter()
        upkeep = now - arrived + delivery.choosing_seconds
        self._stalls.append(Stall(delivery.rule, arrived - began, upkeep, now - self._taken_at))
        self._taken, self._taken_at = step + 1, now

        part.transport.bytes_to += delivery.fetched.bytes_sent  # they count for the step that they serve
        for decision in delivery.decisions:
            part.transport.events.send("decision", rank=part.transport.rank, step=step, message=decision)
        return sample, graphs, features

    def close(self) -> None:
        """Lets the fetches under way end, as the other ranks have started them too."""
        with self._part.transport.events.waiting():
            wait([fetching for _, fetching in self._under_way])
        for threads in (self._sampling, self._fetching, self._waiters):
            threads.shutdown(cancel_futures=True)

    def _start_work(self) -> None:
        stop = self._steps.stop
        for step in range(self._taken + len(self._under_way), min(self._taken + self._depth + 1, stop)):
            known = range(self._announced, min(step + self._window + 1, stop))
            building = self._sampling.submit(self._build, self._sampled(step))
            news = [self._sampled(later) for later in known]
            self._under_way.append((building, self._fetching.submit(self._fetch, step, self._samples[step], news)))
            self._announced = max(self._announced, known.stop)
        if self._depth and self._announced < stop:
            self._sampled(self._announced)  # so that the next fetch finds it ready

    def _sampled(self, step: int) -> Future[Sample]:
        if step not in self._samples:
            self._samples[step] = self._sampling.submit(self._sample, step)
        return self._samples[step]

    def _build(self, sample: Future[Sample]) -> Callable[[], list[Graph]]:
        return self._part.prepare_blocks(sample.result().blocks, self._workload)

    def _fetch(self, step: int, sample: Future[Sample], news: list[Future[Sample]]) -> _Fetch:
        policy = self._policy
        coming = [later.result().remote_nodes for later in news]
        while self._stalls:
            policy.stalled(self._stalls.popleft())
        began, wanted = time.thread_time(), sample.result().remote_nodes
        for rows in coming:
            policy.announce(rows)
        rule, change = policy.rule, policy.step(wanted)
        choosing = time.thread_time() - began
        fetched = self._fetcher.fetch(wanted[change.missed])
        policy.transferred(fetched.counts, fetched.seconds, self._steps.stop - step - 1)
        return _Fetch(rule, change, fetched, choosing, policy.decisions())
