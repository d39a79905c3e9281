"""A cluster as a site file declares it, in place of measurements."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from halograph.storage.errors import InputError
from halograph.storage.profile import ClusterProfile, Link, SharedLink, WorkerProfile
from halograph.storage.settings.fields import parse_bytes, parse_rate, parse_seconds, require, setting

# Speeds in thousands of millions a second. These are about those of one core of a server.
WORKER_DEFAULTS = {"count": None, "site": "", "dense": 60, "sparse": 5, "memory": "16GB", "gpu": False}
LINK_DEFAULTS = {"rate": "10Gbit", "latency": "0.1ms"}
SAMPLE_SPEED = 2e7
FIXED_SECONDS = 5e-4
UPLOAD_SPEED = 5e9
MOST_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class DeclaredProfile:
    workers: dict[str, dict[str, Any]] = setting(
        doc="By name: `dense` (GFLOP/s), `sparse` (10^9 edge channels a second), `memory` and `site`. "
        "`gpu: true` plans its memory as a GPU's. "
        "With `count`, that many workers, numbered from 0 after the name."
    )
    links: dict[str, dict[str, Any]] | None = setting(
        None,
        doc="`rate` and `latency` inside a site (`east`), shared between two (`east/west`), or elsewhere (`default`).",
    )

    def __post_init__(self) -> None:
        self.cluster()

    def cluster(self) -> ClusterProfile:
        placed = [pair for name, given in self.workers.items() for pair in _workers(name, given)]
        names, sites = [worker.name for worker, _ in placed], [site for _, site in placed]
        require(1 <= len(names) <= MOST_WORKERS, "profile.workers", len(names), f"1 to {MOST_WORKERS} workers")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"profile.workers has two workers called {twice[0]}. Rename one.")
        declared = {_ends(key, sites): _link(key, given) for key, given in (self.links or {}).items()}
        default = declared.get(frozenset(), _link("default", {}))

        def between(first: str, second: str) -> tuple[float, float]:
            return declared.get(frozenset((first, second)), default)

        ranks = range(len(names))
        links = [Link(i, j, *between(sites[i], sites[j])) for i, j in itertools.combinations(ranks, 2)]
        members = {site: tuple(rank for rank in ranks if sites[rank] == site) for site in sites}
        trunks = [SharedLink(members[a], members[b], between(a, b)[1]) for a, b in itertools.combinations(members, 2)]
        cards = []  # each as fast as its worker's best link
        for rank in ranks if len(names) > 1 else ():
            others = tuple(other for other in ranks if other != rank)
            cards.append(SharedLink((rank,), others, max(between(sites[rank], sites[o])[1] for o in others)))
        return ClusterProfile(tuple(worker for worker, _ in placed), tuple(links), (*trunks, *cards))


def size_of(key: str, value: object) -> int:
    size = parse_bytes(str(value))
    require(bool(size), key, value, "a size such as 2GB")
    return size or 0


def _workers(name: str, given: Mapping[str, Any]) -> list[tuple[WorkerProfile, str]]:
    key = f"profile.workers.{name}"
    values = _filled(key, given, WORKER_DEFAULTS)
    for speed in ("dense", "sparse"):
        value = values[speed]
        require(type(value) in (int, float) and 0 < value < math.inf, f"{key}.{speed}", value, "a number above 0")
    count = values["count"]
    counted = count is None or (type(count) is int and 1 <= count <= MOST_WORKERS)
    require(counted, f"{key}.count", count, f"a whole number from 1 to {MOST_WORKERS}")
    speeds = values["dense"] * 1e9, values["sparse"] * 1e9, SAMPLE_SPEED, FIXED_SECONDS
    memory = size_of(f"{key}.memory", values["memory"])
    require(type(values["gpu"]) is bool, f"{key}.gpu", values["gpu"], "true or false")
    upload_speed = UPLOAD_SPEED if values["gpu"] else 0.0
    names = [name] if count is None else [f"{name}{number}" for number in range(count)]
    return [(WorkerProfile(each, *speeds, memory, upload_speed), str(values["site"])) for each in names]


def _ends(key: str, sites: list[str]) -> frozenset[str]:
    if key == "default":
        return frozenset()
    ends = [end.strip() for end in key.split("/")]
    if len(ends) > 2 or not all(end in sites for end in ends):
        known = ", ".join(sorted(set(sites) - {""})) or "none"
        raise InputError(f"profile.links.{key} must be `default`, a site, or two as in east/west. The sites: {known}.")
    return frozenset(ends)


def _link(name: str, given: Mapping[str, Any]) -> tuple[float, float]:
    """Seconds, and bytes a second."""
    key = f"profile.links.{name}"
    values = _filled(key, given, LINK_DEFAULTS)
    latency, rate = parse_seconds(values["latency"]), parse_rate(values["rate"])
    require(latency >= 0, f"{key}.latency", values["latency"], "a time such as 2ms")
    require(rate > 0, f"{key}.rate", values["rate"], "a rate such as 100Mbit or 10Gbit")
    return latency, rate


def _filled(key: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in defaults:
            raise InputError(f"Unknown key {key}.{name}. The keys are: {', '.join(defaults)}.")
    return {**defaults, **given}
