"""Keeps a sampled rank fed: one thread samples, a second talks to the owners, and the caller computes.

    sampling   ... t + lead + window       sampling is deterministic, so the cache can know these steps
    fetching   ... t + lead                the rows that the cache will lack, for several steps at once if they are few
    building   ... t + depth               the blocks' graphs
    computing  t

Work is only ever started by the caller, a step's worth at a time. That bounds the queues, and leaves all ranks with the
same number of fetches wherever training stops. For a GPU, both threads leave their results in pinned memory, and the
caller starts the copies. It is a step ahead of the GPU, so they arrive while the step before is being computed.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from halograph.kernels import Graph
from halograph.trainer.cost.memory import DELIVERY_BYTES, FETCH_DEPTH, MOST_ASKED
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import make_current
from halograph.trainer.distributed.features import Features
from halograph.trainer.distributed.part import Part
from halograph.trainer.sampled.batches import Sample
from halograph.trainer.sampled.cache.directory import MOST_AHEAD, Change, Ids, Rule
from halograph.trainer.sampled.cache.feature_cache import FeatureCache
from halograph.trainer.sampled.cache.tuning import Stall
from halograph.trainer.sampled.cache.typed_store import TypedStore
from halograph.trainer.sampled.fetcher import Delivery, FeatureFetcher

WINDOW_BYTES = 128 << 20  # of host memory, for the samples of coming steps


@dataclass(frozen=True, eq=False)
class _Choice:
    """What the cache's policy made of one step."""

    rule: Rule
    change: Change
    missed: Ids
    seconds: float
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
        store, policy = cache.store, cache.policy
        self._part, self._sample, self._steps, self._store = part, sample, steps, store
        self._workload, self._policy, self._depth = workload, policy, depth
        self._sampling = ThreadPoolExecutor(1, "sample", make_current, (part.device,))
        self._fetching = ThreadPoolExecutor(1, "fetch", make_current, (part.device,))
        tables, index = (store.served, store.index) if isinstance(store, TypedStore) else ([store.served], None)
        self._fetcher = FeatureFetcher(part, tables, index, cache.plan.rounded)

        # The sampling thread fills these two, and `take` empties them.
        first = self._sampling.submit(sample, steps.start).result()
        self._samples, self._choices = {steps.start: first}, dict[int, _Choice]()
        self._window = window_for(first) if policy.looks_ahead else 0
        self._together = self._steps_together(first) if depth else 1
        # A fetch starts this many steps early, so that it may take as long as the steps that the one before serves.
        self._notice = max(depth, self._together) if depth else 0
        self._taken = self._fetched = self._chosen = self._announced = steps.start
        self._building: deque[Future[Callable[[], list[Graph]]]] = deque()
        self._deliveries: deque[tuple[Future[Delivery], int]] = deque()  # by step, with its place in the delivery
        self._failure: BaseException | None = None  # the first on the fetching thread
        # What the policy has yet to hear of. Only the sampling thread may touch it.
        self._stalls: deque[Stall] = deque()
        self._transfers: deque[tuple[Sequence[float], dict[int, float]]] = deque()
        self._taken_at = time.perf_counter()

    def take(self, step: int) -> tuple[Sample, list[Graph], Features]:
        """A step's sample, its blocks as graphs, and the features of its `nodes`."""
        if step != self._taken or step not in self._steps:
            raise ValueError(f"step {step} was asked for, but the next of {self._steps} is {self._taken}")
        part = self._part
        self._start_work()
        building, (delivering, place) = self._building.popleft(), self._deliveries.popleft()
        with part.meter.phase("sample"):
            upload_blocks = building.result()
            graphs = upload_blocks()
        with part.meter.phase("fetch"):
            began = time.perf_counter()
            with part.transport.events.waiting():
                delivery = delivering.result()
            sample, choice, staged = self._samples.pop(step), self._choices.pop(step), delivery.rows[place]
            rows, change = part.copies.upload(staged) if len(staged) else staged, choice.change
            features = self._store.take(sample.nodes, sample.remote, change.missed, rows)
            arrived = time.perf_counter()
            self._store.keep(choice.missed, change.slots, change.kept, rows, staged)
        now = time.perf_counter()
        self._stalls.append(Stall(choice.rule, arrived - began, now - arrived + choice.seconds, now - self._taken_at))
        self._taken, self._taken_at = step + 1, now

        part.transport.bytes_to += delivery.bytes_sent[place]  # they count for the step that they serve
        for decision in choice.decisions:
            part.transport.events.send("decision", rank=part.transport.rank, step=step, message=decision)
        return sample, graphs, features

    def work_ahead(self) -> None:
        """Start now what the next `take` would. All ranks call it equally often.

        A caller does so when it is about to wait. Where the threads share its processor, work that runs beside its
        own only slows that down by as much.
        """
        if self._depth:
            self._start_work()

    def close(self) -> None:
        """Lets the fetches under way end, as the other ranks have started them too.

        If one has failed, that is raised although no step needs its rows, since the others are still waiting for it.
        """
        with self._part.transport.events.waiting():
            self._fetching.shutdown()
        self._sampling.shutdown(cancel_futures=True)
        if self._failure:
            raise self._failure

    def _steps_together(self, first: Sample) -> int:
        """How many steps a fetch serves. All ranks must agree on it."""
        by_samples = (window_for(first) + 1) // 4  # theirs are held beside those of the window
        by_rows = DELIVERY_BYTES // (len(first.remote) * self._store.row_bytes + 1)
        with self._part.transport.events.waiting():
            return -self._part.transport.side_channel().max(-max(1, min(by_samples, by_rows, MOST_ASKED)))

    def _start_work(self) -> None:
        stop = self._steps.stop
        for step in range(self._taken + len(self._building), min(self._taken + self._depth + 1, stop)):
            latest = step - self._depth + self._notice  # the last step that a fetch may now start with
            building = self._sampling.submit(self._prepare, step, min(latest + self._together, stop))
            self._building.append(building)
            while self._fetched < min(latest + 1, stop):
                steps = range(self._fetched, min(self._fetched + self._together, stop))
                delivering, self._fetched = self._fetching.submit(self._fetch, steps, building), steps.stop
                self._deliveries.extend((delivering, place) for place in range(len(steps)))

    def _prepare(self, step: int, unchosen: int) -> Callable[[], list[Graph]]:
        """On the sampling thread. After the first call, it moves each line of the diagram on by one step."""
        while self._chosen < unchosen:
            self._choices[self._chosen] = self._choose(self._chosen)
            self._chosen += 1
        return self._part.prepare_blocks(self._samples[step].blocks, self._workload)

    def _choose(self, step: int) -> _Choice:
        policy, news = self._policy, range(self._announced, min(step + self._window + 1, self._steps.stop))
        for later in news:
            self._samples[later] = self._samples.get(later) or self._sample(later)
        self._announced = max(self._announced, news.stop)
        while self._stalls:
            policy.stalled(self._stalls.popleft())
        while self._transfers:
            policy.transferred(*self._transfers.popleft(), self._steps.stop - step)
        began, wanted = time.thread_time(), self._samples[step].remote_nodes
        for later in news:
            policy.announce(self._samples[later].remote_nodes)
        rule, change = policy.rule, policy.step(wanted)
        return _Choice(rule, change, wanted[change.missed], time.thread_time() - began, policy.decisions())

    def _fetch(self, steps: range, choosing: Future[Callable[[], list[Graph]]]) -> Delivery:
        if self._failure:  # the other ranks would take this fetch's messages for the rest of the one that failed
            raise self._failure
        try:
            choosing.result()
            delivery = self._fetcher.fetch([self._choices[step].missed for step in steps])
        except BaseException as error:
            self._failure = error
            raise
        self._transfers.append((delivery.counts, delivery.seconds))
        return delivery
