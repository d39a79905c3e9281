"""How a new model stands against its baselines. Only validation scores count, as they decide what is promoted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from halograph.storage.assignment import ADAMIC_ADAR, CONSTANT, ENDS, TREES, TREES_WITH_NEIGHBOURS, Metrics
from halograph.trainer.objectives.base import Score

_IN_WORDS = {CONSTANT: "a constant", ENDS: "the ends' labels", ADAMIC_ADAR: "Adamic-Adar"}  # others read as they are
_ROUNDING = 1e-9  # equal scores may be summed in another order


@dataclass(frozen=True)
class Comparison:
    loses: str | None  # to which baseline, and by how much
    graph_helped: bool | None = None  # None without the trees
    about_graph: str = ""  # the same in a sentence, with its figures

    @classmethod
    def of(cls, score: Score, model: Metrics, baselines: Mapping[str, Metrics], examples: int) -> Self:
        """From validation metrics, on so many examples."""
        baselines = {name: metrics for name, metrics in baselines.items() if score.name in metrics}
        if not baselines:
            return cls(None)

        def figure(name: str, metrics: Metrics) -> str:
            return f"{score.text(metrics[score.name])} for {_IN_WORDS.get(name, name.replace('_', ' '))}"

        def best(*names: str) -> tuple[str, Metrics]:
            known = {"the model": model, **baselines}
            return max(((x, known[x]) for x in names if x in known), key=lambda item: score.merit(item[1]))

        rival, rivals = best(*baselines)
        slack = _ROUNDING * abs(model[score.name])
        # To draw with the trees is no fault. To draw with a constant is to have learned nothing.
        beaten = score.merit(model) < score.merit(rivals) - slack
        idle = CONSTANT in baselines and score.merit(model) <= score.merit(baselines[CONSTANT]) + slack
        loses = f"its validation {score.title} is {score.text(model[score.name])}, against {figure(rival, rivals)}"
        if TREES_WITH_NEIGHBOURS not in baselines:
            return cls(loses if beaten or idle else None)

        with_graph, without = best("the model", TREES_WITH_NEIGHBOURS, ENDS), best(CONSTANT, TREES)
        gain = score.merit(with_graph[1]) - score.merit(without[1])
        helped = gain > score.standard_error(without[1][score.name], examples)
        outcome = "helped" if helped else "did not clearly help" if gain > 0 else "did not help"
        return cls(
            loses if beaten or idle else None,
            helped,
            f"The graph {outcome}: the best validation {score.title} with it is {figure(*with_graph)}, and without it "
            f"{figure(*without)}.",
        )
