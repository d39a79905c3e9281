"""Keeps a sampled rank fed: one thread samples, a second talks to the owners, and the caller computes.

    sampling   ... t + lead + window       sampling is deterministic, so the cache can know these steps
    choosing   ... t + lead                which rows the cache will lack; the owners hear of several steps at once
    fetching   ... t + depth               and building the blocks' graphs
    computing  t

Work is only ever started by the caller, a step's worth at a time. That bounds the queues, and leaves all ranks with the
same number of fetches wherever training stops. For a GPU, both threads leave their results in pinned memory, and the
caller starts the copies. It is a step ahead of the GPU, so they arrive while the step before is being computed.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from halograph.kernels import Graph
from halograph.trainer.cost.memory import FETCH_DEPTH
from halograph.trainer.cost.workload import Workload
from halograph.trainer.device import make_current
from halograph.trainer.distributed.features import Features
from halograph.trainer.distributed.part import Part
from halograph.trainer.sampled.batches import Sample
from halograph.trainer.sampled.cache.directory import MOST_AHEAD, Change, Ids, Rule
from halograph.trainer.sampled.cache.feature_cache import FeatureCache
from halograph.trainer.sampled.cache.tuning import Stall
from halograph.trainer.sampled.cache.typed_store import TypedStore
from halograph.trainer.sampled.fetcher import Delivery, FeatureFetcher, Request

WINDOW_BYTES = 128 << 20  # of host memory, for the samples of coming steps
MOST_ASKED = 8  # steps in one request. More would save little, and delay what `auto` learns from its choices
DELIVERY_BYTES = 4 << 20  # the rows of several steps travel together while they would fit in this without a cache


@dataclass(frozen=True, eq=False)
class _Choice:
    """What the cache's policy made of one step."""

    rule: Rule
    change: Change
    missed: Ids
    seconds: float
    decisions: list[str]


@dataclass(frozen=True, eq=False)
class _Started:
    building: Future[Callable[[], list[Graph]]]
    delivering: Future[Delivery]
    place: int  # among the delivery's steps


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
        # A thread waits for each peer, as nothing else tells which of them was slow.
        self._waiters = ThreadPoolExecutor(part.transport.size, "arrival")
        tables, index = (store.served, store.index) if isinstance(store, TypedStore) else ([store.served], None)
        self._fetcher = FeatureFetcher(part, tables, index, cache.plan.rounded, self._waiters)

        # The sampling thread fills these two, and `take` empties them.
        first = self._sampling.submit(sample, steps.start).result()
        self._samples, self._choices = {steps.start: first}, dict[int, _Choice]()
        self._window = window_for(first) if policy.looks_ahead else 0
        self._steps_asked, self._steps_delivered = self._steps_together(first) if depth else (1, 1)
        # An owner hears of a step before its rows are due, so that a slow link's delays do not add up.
        self._notice = min(depth, self._steps_asked - 1)
        self._lead = self._notice + self._steps_asked
        self._taken = self._started = self._asked = self._chosen = self._announced = steps.start
        self._under_way: deque[_Started] = deque()
        self._askings: dict[int, Future[list[Request]]] = {}  # by their first step
        # What the policy has yet to hear of. Only the sampling thread may touch it.
        self._stalls: deque[Stall] = deque()
        self._transfers: deque[tuple[Sequence[float], dict[int, float]]] = deque()
        self._taken_at = time.perf_counter()

    def take(self, step: int) -> tuple[Sample, list[Graph], Features]:
        """A step's sample, its blocks as graphs, and the features of its `nodes`."""
        if step != self._taken or step not in self._steps:
            raise ValueError(f"step {step} was asked for, but the next of {self._steps} is {self._taken}")
        part = self._part
        self._start_until(step + self._depth + 1)
        started = self._under_way.popleft()
        with part.meter.phase("sample"):
            upload_blocks = started.building.result()
            graphs = upload_blocks()
        with part.meter.phase("fetch"):
            began = time.perf_counter()
            with part.transport.events.waiting():
                delivery = started.delivering.result()
            sample, choice, staged = self._samples.pop(step), self._choices.pop(step), delivery.rows[started.place]
            rows, change = part.copies.upload(staged) if len(staged) else staged, choice.change
            features = self._store.take(sample.nodes, sample.remote, change.missed, rows)
            arrived = time.perf_counter()
            self._store.keep(choice.missed, change.slots, change.kept, rows, staged)
        now = time.perf_counter()
        self._stalls.append(Stall(choice.rule, arrived - began, now - arrived + choice.seconds, now - self._taken_at))
        self._taken, self._taken_at = step + 1, now

        part.transport.bytes_to += delivery.bytes_sent[started.place]  # they count for the step that they serve
        for decision in choice.decisions:
            part.transport.events.send("decision", rank=part.transport.rank, step=step, message=decision)
        return sample, graphs, features

    def work_ahead(self) -> None:
        """Start now what the next `take` would. All ranks call it equally often.

        A caller does so when it is about to wait. Where the threads share its processor, work that runs beside its
        own only slows that down by as much.
        """
        if self._depth:
            self._start_until(self._taken + self._depth + 1)

    def close(self) -> None:
        """Lets the exchanges under way end, as the other ranks have started them too."""
        with self._part.transport.events.waiting():
            wait([self._fetching.submit(lambda: None)])
        for threads in (self._sampling, self._fetching, self._waiters):
            threads.shutdown(cancel_futures=True)

    def _steps_together(self, first: Sample) -> tuple[int, int]:
        """How many steps a request serves, and a delivery: the same on all ranks, and the first a multiple."""
        channel = self._part.transport.side_channel()
        with self._part.transport.events.waiting():
            window = -channel.max(-window_for(first))
            row_bytes = channel.max(len(first.remote) * self._store.row_bytes)
        asked = int(np.clip((window + 1) // 4, 1, MOST_ASKED))  # their samples are held beside the window's
        delivered = int(np.clip(DELIVERY_BYTES // (row_bytes + 1), 1, asked))
        return asked - asked % delivered, delivered

    def _start_until(self, stop: int) -> None:
        for step in range(self._started, min(stop, self._steps.stop)):
            building, number = self._sampling.submit(self._prepare, step), step - self._steps.start
            self._ask_until(step + 1, building)
            if (place := number % self._steps_delivered) == 0:
                among = number % self._steps_asked
                steps = slice(among, among + self._steps_delivered)
                self._delivering = self._fetching.submit(self._deliver, self._askings[step - among], steps)
                if steps.stop == self._steps_asked:
                    del self._askings[step - among]
            self._ask_until(step + 1 + self._notice, building)
            self._under_way.append(_Started(building, self._delivering, place))
            self._started = step + 1

    def _ask_until(self, stop: int, choosing: Future[Callable[[], list[Graph]]]) -> None:
        while self._asked < min(stop, self._steps.stop):
            steps = range(self._asked, min(self._asked + self._steps_asked, self._steps.stop))
            self._askings[steps.start], self._asked = self._fetching.submit(self._ask, steps, choosing), steps.stop

    def _prepare(self, step: int) -> Callable[[], list[Graph]]:
        """On the sampling thread. After the first call, it moves each line of the diagram on by one step."""
        while self._chosen < min(step + self._lead, self._steps.stop):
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

    def _ask(self, steps: range, choosing: Future[Callable[[], list[Graph]]]) -> list[Request]:
        choosing.result()
        return self._fetcher.ask([self._choices[step].missed for step in steps])

    def _deliver(self, asking: Future[list[Request]], steps: slice) -> Delivery:
        delivery = self._fetcher.deliver(asking.result()[steps])
        self._transfers.append((delivery.counts, delivery.seconds))
        return delivery
