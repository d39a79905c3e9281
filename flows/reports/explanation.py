"""An explanation on a terminal, and the words that the picture shares with it."""

import math
from collections.abc import Callable

from halograph.flows.reports.terminal import print_table
from halograph.storage.quoting import for_line
from halograph.tasks.few_nodes.explanation import Cause, Explanation


def print_explanation(explanation: Explanation, model: str, picture: str) -> None:
    effect_text = effect_format(explanation)
    facts = {
        "Node": explanation.node,
        **({} if explanation.time is None else {"As of": value_text(explanation.time)}),
        "Model": model,
        "Prediction": value_text(explanation.prediction),
        "Explained": f"the {explanation.subject}: {number_text(explanation.score)}, "
        f"against {number_text(explanation.reference_score)} if it and all around it were average",
        "In all": ", ".join(f"{name} {effect_text(effect)}" for name, effect in parts_of(explanation).items()),
        "Picture": picture,
    }
    for title, text in facts.items():
        print(f"{title:<12} {for_line(text)}")
    print()
    rows = [
        [str(rank), effect_text(each.effect), _whose(each), each.column, _value(each, explanation)]
        for rank, each in enumerate(explanation.causes, 1)
    ]
    print_table(["rank", "effect", "of", "column", "value"], rows)
    if explanation.neighbour_features:
        of = f"{'a sample of ' if explanation.sampled else ''}{explanation.neighbourhood:,}"
        print(f"\nThe neighbours' columns, summed over {of} nodes:")
        print_table(["effect", "column"], [[effect_text(x.effect), x.column] for x in explanation.neighbour_features])


def parts_of(explanation: Explanation) -> dict[str, float]:
    totals = explanation.totals
    parts = {
        "own features": totals.features,
        "neighbours' features": totals.neighbours,
        "neighbours' labels" if explanation.time is None else "earlier labels": totals.labels,
        "unexplained": totals.unexplained,
    }
    return {name: effect for name, effect in parts.items() if effect is not None}


def with_value(cause: Cause) -> str:
    return cause.column if cause.value is None else f"{cause.column} = {value_text(cause.value)}"


def value_text(value: object) -> str:
    """A cell of a table."""
    if isinstance(value, list):
        return f"[{', '.join(map(value_text, value))}]"
    return "" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)


def number_text(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.1f}"


def effect_format(explanation: Explanation) -> Callable[[float], str]:
    """Every effect gets as many decimals as show three digits of the largest cause."""
    largest = max((abs(cause.effect) for cause in explanation.causes), default=1) or 1
    decimals = min(max(2 - math.floor(math.log10(largest)), 0), 12)
    return lambda effect: f"{effect:+z,.{decimals}f}"


def _whose(cause: Cause) -> str:
    if cause.kind == "neighbour":
        return f"{cause.node} (hop {cause.hops})"
    return "itself" if cause.kind == "feature" else "neighbours"


def _value(cause: Cause, explanation: Explanation) -> str:
    if cause.kind != "labels":
        return value_text(cause.value)
    if explanation.time is not None:
        return "earlier ones, with its own"
    if cause.value is None:
        return "no direct neighbour has one"
    among = f"{explanation.labelled_neighbours:,} labelled next to it"
    if explanation.explained_class is None:
        return f"mean {number_text(cause.value)} of {among}"
    return f"{explanation.explained_class} in {cause.value:.0%} of {among}"
