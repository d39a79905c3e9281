"""What a link job's reports say beside its scores: how they were ranked, and how the best new links were found."""

from collections.abc import Mapping
from typing import Any

from halograph.flows.run.result import Evaluation

_SPLITS = {"val": "validation", "test": "test"}


def link_facts(evaluation: Evaluation) -> dict[str, str]:
    """By title. They are empty for other tasks."""
    return {
        "New nodes": _new_nodes(evaluation),
        "Ranking": _ranking(evaluation.ranking or {}),
        "Search": _search(evaluation.search) if evaluation.search else "",
    }


def _new_nodes(evaluation: Evaluation) -> str:
    """A node is new if training saw none of its links."""
    clauses = []
    for split, title in _SPLITS.items():
        metrics, counts = getattr(evaluation.model, split), (evaluation.ranking or {}).get(split, {})
        score = evaluation.headline or next(iter(evaluation.shown), None)
        if score and (new := metrics.get(f"new_{score.name}")) is not None:
            known = metrics.get(f"known_{score.name}")
            others = "" if known is None else f", and {score.text(known)} on the others"
            clauses.append(f"{title} {score.name} {score.text(new)} on their {_links(counts['new'])}{others}")
    return "; ".join(clauses)


def _ranking(ranking: Mapping[str, Any]) -> str:
    def held_out(counts: Mapping[str, int], title: str) -> str:
        ranked, queries = counts["ranked_queries"], counts["queries"]
        sample = f" ({ranked:,} of their {queries:,} queries)" if ranked < queries else ""
        return f"{_links(counts['held_out'], title)}{sample}"

    splits = [held_out(ranking[split], title) for split, title in _SPLITS.items() if split in ranking]
    if not splits:
        return ""
    if ranking.get("in_time"):
        paired = "Average precision holds each against one random destination"
        return f"{' and '.join(splits)}, each as of its time, against {ranking['against']}. {paired}"
    return f"{' and '.join(splits)}, against {ranking['against']}"


def _search(search: Mapping[str, Any]) -> str:
    found = f"the best {search['top_k']:,} of {search['candidates']:,} nodes for each of {search['sources']:,} sources"
    if "recall" not in search:
        return f"{found}, exactly"
    return f"{found}, by an index that found {search['recall']:.1%} of them for {search['recall_sources']:,} sources"


def _links(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [f"{count:,}", kind, "link" if count == 1 else "links"]))
