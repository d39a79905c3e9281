"""Chooses routes for a mapping: one change at a time, kept if the cost model says that it pays and fits."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from halograph.storage.routes import EVERY_DEGREE, GroupLink, LayerRoutes, Routes
from halograph.trainer.cost.costs import CostModel, Estimate
from halograph.trainer.cost.load import Load

# In sampled mode `project` lets the owner do more than project a row: it computes whole layers for those who need them.
TECHNIQUES = ("reduction", "project", "recompute", "relay", "sums", "overlap")
LEAST_GAIN = 0.01  # a smaller one is within the model's error, and the plainer route is the safer
CLEAR_GAIN = 0.15  # computing at the owners makes ranks wait for each other, and unequal steps add to those waits
MOST_SINGLE_LINKS = 12  # with more, links are decided by kind only: between groups, or inside them

Links = frozenset[GroupLink]
Choice = tuple[Routes, Estimate]


def better(new: Estimate, old: Estimate, least_gain: float = LEAST_GAIN) -> bool:
    """Fitting in memory comes first, and then doing so without mapped files."""
    if (new.overflow, new.maps) != (old.overflow, old.maps):
        return new.badness < old.badness
    return new.seconds < old.seconds * (1 - least_gain)


@dataclass
class RouteSearch:
    model: CostModel
    load_of: Callable[[Routes], Load]
    sites: list[tuple[int, ...]]  # ways of grouping the ranks, coarsest first
    degrees: NDArray[np.int64]  # in-degrees below which recomputing is worth a try, beside recomputing every node
    techniques: Collection[str] = TECHNIQUES

    def best(self, *, thorough: bool) -> Choice:
        """With `thorough`, every level of the tree is tried, and links are also decided one by one."""
        ranks, layers = len(self.model.dense), len(self.model.workload.layers)
        routes = Routes.direct(ranks, layers)
        best = routes, self._estimate(routes)
        if ranks == 1 or not self.techniques:
            return best
        for groups in (self.sites if thorough else self.sites[:1]) or [routes.groups]:
            found = self._descend(replace(routes, groups=groups), thorough)
            best = found if better(found[1], best[1], 0) else best
        return best

    def best_sampled(self, *, thorough: bool, single_links: bool) -> Choice:
        """Without `thorough`, all links are decided together."""
        ranks, layers = len(self.model.dense), len(self.model.workload.layers)
        routes = Routes.direct(ranks, layers)
        plain = routes, self._estimate(routes)
        if ranks > 1 and "reduction" in self.techniques:
            plain = self._improved(plain, self._reductions(routes))
        if ranks == 1 or layers == 1 or "project" not in self.techniques:
            return plain
        best = plain
        for groups in (self.sites if single_links else self.sites[:1]) or [routes.groups]:
            found = self._at_owners((replace(plain[0], groups=groups), plain[1]), thorough, single_links)
            best = found if better(found[1], best[1], 0) else best
        return best if better(best[1], plain[1], CLEAR_GAIN) else plain

    def _at_owners(self, best: Choice, thorough: bool, single_links: bool) -> Choice:
        routes, hidden = best[0], range(len(best[0].layers) - 1)
        between, inside = _kinds_of_link(routes.groups)
        kinds = [between | inside, between, inside] if inside and thorough else [between | inside]
        # A layer may pay only together with those below it, so the first few are tried at once.
        best = self._improved(best, (_at_owner(routes, hidden[: top + 1], links) for links in kinds for top in hidden))
        if not thorough:
            return best
        links_differ = bool(self.sites) or len(set(self.model.dense)) > 1
        singles = [frozenset([link]) for link in sorted(kinds[0])] if single_links and links_differ else []
        for links in kinds + singles * (len(singles) <= MOST_SINGLE_LINKS):
            for index in hidden:
                changed = _toggled(best[0].layers[index].at_owner, links)
                best = self._improved(best, [_at_owner(best[0], [index], changed)])
        return best

    def _improved(self, start: Choice, alternatives: Iterable[Routes]) -> Choice:
        best = start
        for changed in alternatives:
            estimate = self._estimate(changed)
            if better(estimate, start[1]) and better(estimate, best[1], LEAST_GAIN / 2):
                best = changed, estimate
        return best

    def _descend(self, routes: Routes, thorough: bool) -> Choice:
        best = routes, self._estimate(routes)
        between, inside = _kinds_of_link(routes.groups)
        every = between | inside
        rounds = [[between, every, inside] if inside else [between]]
        if thorough:
            singles = [frozenset([link]) for link in sorted(every)] if len(every) <= MOST_SINGLE_LINKS else []
            rounds += [rounds[0], *([links] for links in singles)]
        for link_sets in rounds:
            for changes in self._decisions(link_sets):
                best = self._improved(best, changes(best[0]))
        return self._tidied(*best)

    def _tidied(self, routes: Routes, estimate: Estimate) -> Choice:
        """Without the choices for a layer that a later choice, such as recomputing, has left with nothing to send."""
        counted = zip(routes.layers, self.load_of(routes).layers, strict=True)
        return replace(routes, layers=tuple(x if load.hops else LayerRoutes() for x, load in counted)), estimate

    def _decisions(self, link_sets: list[Links]) -> Iterator[Callable[[Routes], Iterator[Routes]]]:
        """Each gives the alternatives to one part of some routes."""
        layers = self.model.workload.layers
        if "reduction" in self.techniques:
            yield self._reductions
        # A typed graph's first rows may cross in each step, where its halo's features are too wide to hold.
        if "project" in self.techniques and (layers[0].narrows or self.model.workload.is_typed):
            yield lambda routes: (replace(routes, project=_toggled(routes.project, links)) for links in link_sets)
        if "project" in self.techniques and self.model.workload.inputs.vector_width:
            yield lambda routes: self._routed_vectors(routes, link_sets)
        for index in range(len(layers)):
            yield lambda routes, index=index: self._layer_changes(routes, index, link_sets)  # type: ignore[misc]
        if "recompute" in self.techniques and len(layers) > 1:
            yield lambda routes: self._recomputations(routes, link_sets)

    def _reductions(self, routes: Routes) -> Iterator[Routes]:
        pair = [(0, 1)] * (len(routes.groups) == 2)  # two workers can swap their gradients in a single round
        for groups in [None, (0,) * len(routes.groups), *self.sites, *pair]:
            yield replace(routes, reduction=groups)

    def _routed_vectors(self, routes: Routes, link_sets: list[Links]) -> Iterator[Routes]:
        """Learned vectors cross in every step anyway. As the first layer's rows, they may be relayed or summed."""
        if not routes.project:
            for links in link_sets:
                yield from self._layer_changes(replace(routes, project=links), 0, link_sets)

    def _layer_changes(self, routes: Routes, index: int, link_sets: list[Links]) -> Iterator[Routes]:
        if index == 0 and not routes.project:
            return
        now, linear, allowed = routes.layers[index], self.model.workload.linear, self.techniques
        grouped = len(set(routes.groups)) < len(routes.groups)
        far = frozenset(link for link in link_sets[0] if link[0] != link[1])
        relays = [now.relay, _toggled(now.relay, far)] if "relay" in allowed and grouped and far else [now.relay]
        sums = [now.sums, *(_toggled(now.sums, links) for links in link_sets[:2] if "sums" in allowed and linear)]
        overlaps = (False, True) if "overlap" in allowed and linear else (False,)
        for choice in itertools.starmap(LayerRoutes, itertools.product(relays, sums, overlaps)):
            if choice != now:
                yield replace(routes, layers=(*routes.layers[:index], choice, *routes.layers[index + 1 :]))

    def _recomputations(self, routes: Routes, link_sets: list[Links]) -> Iterator[Routes]:
        for links, limit in itertools.product(link_sets, [0, *self.degrees.tolist(), EVERY_DEGREE]):
            limits = dict(routes.recompute) | dict.fromkeys(links, limit)
            recompute = frozenset((link, below) for link, below in limits.items() if below)
            if recompute != routes.recompute:
                yield replace(routes, recompute=recompute)

    def _estimate(self, routes: Routes) -> Estimate:
        return self.model.estimate(self.load_of(routes), routes.reduction)


def _kinds_of_link(groups: tuple[int, ...]) -> tuple[Links, Links]:
    """Those between groups, and those inside them."""
    between = frozenset(itertools.permutations(range(max(groups) + 1), 2))
    return between, frozenset((group, group) for group in np.flatnonzero(np.bincount(groups) > 1).tolist())


def _at_owner(routes: Routes, layers: Collection[int], links: Links) -> Routes:
    changed = (LayerRoutes(at_owner=links) if index in layers else x for index, x in enumerate(routes.layers))
    return replace(routes, layers=tuple(changed))


def _toggled(chosen: Links, links: Links) -> Links:
    return chosen - links if links <= chosen else chosen | links
