"""The plan, for people: on a terminal, and as Markdown for Prefect and MLflow."""

from collections.abc import Callable, Iterator

from halograph.flows.reports import markdown
from halograph.flows.reports.terminal import print_table
from halograph.flows.run.plan_summary import PairSteps, PlanSummary, TreeBranch
from halograph.flows.run.result import GraphCounts, TrainingSummary
from halograph.storage.pairs import LINKS
from halograph.storage.quoting import for_line
from halograph.storage.settings.fields import size_text

Table = tuple[list[str], list[list[str]]]

CLEARLY_FASTER = 0.9  # of the plan's epoch: the planner passes over such a rival only if it is told to
_APPROXIMATE = {"cached_embeddings": "cached embeddings", "lossy_links": "links with 16-bit rows"}
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "epoch_seconds": ("time of an epoch", "{:.3g} s".format),
    "epoch_bytes": ("traffic in an epoch", size_text),
    "cache_hit_rate": ("cache hit rate", "{:.0%}".format),
}


def print_plan(graph: GraphCounts, plan: PlanSummary) -> None:
    print()
    for title, text in _facts(graph, plan).items():
        print(f"{title:<11} {for_line(text)}")
    print("", *map(for_line, tree_lines(plan.tree)), sep="\n")
    for table in _tables(plan):
        print()
        print_table(*table)


def plan_markdown(graph: GraphCounts, plan: PlanSummary) -> str:
    facts, tree = markdown.facts(_facts(graph, plan)), markdown.verbatim(tree_lines(plan.tree))
    return "\n\n".join(["## Plan", facts, tree, *(markdown.table(*each) for each in _tables(plan))])


def outcome_markdown(plan: PlanSummary, training: TrainingSummary) -> str:
    pairs, errors = training.beside(plan), training.errors_of(plan)
    rows = []
    for name, (predicted, measured) in pairs.items():
        title, write = _MEASURES[name]
        rows.append([title, write(predicted), write(measured), f"{errors[f'{name}_error']:+.0%}"])
    return "## Predicted and measured\n\n" + markdown.table(["", "predicted", "measured", "error"], rows)


def tree_lines(branch: TreeBranch) -> list[str]:
    return ["  " * depth + label_of(each) for depth, each in branches(branch)]


def branches(branch: TreeBranch, depth: int = 0) -> Iterator[tuple[int, TreeBranch]]:
    yield depth, branch
    for child in branch.children:
        yield from branches(child, depth + 1)


def label_of(branch: TreeBranch) -> str:
    share = f"{branch.share:.1%} of the nodes" if branch.used else "left out"
    if not branch.children:
        return f"{branch.name}: {share}"
    # Rounded first, or a rate just under a gigabit would print as 1e+03 Mbit/s.
    bits = float(f"{8 * (branch.bytes_per_second or 0):.3g}")
    link = f"{bits / 1e9:g} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:g} Mbit/s"
    return f"{f'linked at {link}' if bits else 'of like speed'}: {share}"


def epoch_bars(plan: PlanSummary) -> list[tuple[str, float, bool]]:
    """Each plan's name, its predicted seconds an epoch, and whether it fits."""
    bars = [("this plan", plan.predicted_epoch_seconds, True)]
    for name, rival in plan.alternatives.items():
        if plan.migration and name != "one worker":  # rivals have none, so even the plan's own mapping is slower
            bars.append((f"{name}, without migration", rival.epoch_seconds, rival.fits))
        elif name != plan.strategy:
            bars.append((name, rival.epoch_seconds, rival.fits))
    return bars if len(plan.workers) + len(plan.left_out) > 1 else bars[:1]  # one worker has no choice


def _facts(graph: GraphCounts, plan: PlanSummary) -> dict[str, str]:
    timings = ", ".join(f"{method} {s * 1e3:.3g} ms" for method, s in plan.layer_seconds_by_ordering.items())
    hit_rate = plan.predicted_hit_rate
    facts = {
        "Graph": str(graph),
        "Messages": _messages(plan, plan.steps) if plan.steps else "",
        "Epoch": _steps(plan.steps) if plan.steps else "",
        "Vectors": f"{size_text(plan.vector_bytes)} with optimiser state, held by owner" if plan.vector_bytes else "",
        "Features": _features(plan),
        "Profile": plan.profile,
        "Ordering": plan.ordering + (f" (one layer: {timings})" if timings else ""),
        "Mapping": f"{plan.strategy}: {plan.edge_cut:.1%} of edges cut, {plan.halo_rows:,} halo rows",
        "Left out": ", ".join(plan.left_out),
        "Migration": ", ".join(plan.migration) or "none",
        "At owners": _at_owners(plan.at_owner),
        "Traffic": f"{size_text(plan.predicted_epoch_bytes)} an epoch" if plan.predicted_epoch_bytes else "",
        "Cache": "" if hit_rate is None else f"{plan.cache_policy}: predicted hit rate {hit_rate:.0%}",
        "Approximate": ", ".join(
            f"{getattr(plan, key):,} {words}" for key, words in _APPROXIMATE.items() if getattr(plan, key)
        ),
        "Bottleneck": plan.bottleneck,
    }
    return {title: text for title, text in facts.items() if text}


def _features(plan: PlanSummary) -> str:
    compact = [f"compact, in {100 * plan.compact_share:.2g}% of their dense bytes"] if plan.compact_share else []
    return "; ".join(compact + [f"mapped from a file on {', '.join(plan.mapped)}"] * bool(plan.mapped))


def _at_owners(shares: list[float]) -> str:
    links = {layer: "all" if share == 1 else f"{share:.0%} of the" for layer, share in enumerate(shares, 1) if share}
    return ", ".join(f"layer {layer} on {which} links" for layer, which in links.items())


def _messages(plan: PlanSummary, steps: PairSteps) -> str:
    """The workers' table counts these, where the graph's line counts the user's rows."""
    edges = sum(worker.edges for worker in plan.workers)
    rows = "rows in the training graph" if steps.unit == LINKS else "rows"  # which in time are all of them
    return f"both ways along the {rows}, which gives the workers {edges:,} edges"


def _steps(steps: PairSteps) -> str:
    text = f"{steps.count:,} step{'s' * (steps.count > 1)} of {steps.examples:,} {steps.unit}"
    text += f" and {steps.negatives:,} shared negatives" * (steps.negatives > 0)
    return text + "; a step's own links carry no messages" * steps.masked


def _tables(plan: PlanSummary) -> list[Table]:
    sizes = [[f"{size.share:.0%}", f"{size.hit_rate:.0%}", size_text(size.epoch_bytes)] for size in plan.cache_by_size]
    by_size = ["cache size", "predicted hit rate", "fetched in an epoch"], sizes
    return [_workers(plan), _epochs(plan), *([by_size] if sizes else [])]


def _workers(plan: PlanSummary) -> Table:
    counts = ("nodes", "edges", "halo_rows", "cached_rows")
    rows = [
        [
            worker.name,
            f"{worker.speed:.2f}",
            f"{worker.share:.1%}",
            *(f"{getattr(worker, key) or 0:,}" for key in counts),
            f"{size_text(worker.predicted_memory_bytes)} of {size_text(worker.memory_bytes)}",
            f"{worker.predicted_busy_seconds:.3g} s",
        ]
        for worker in plan.workers
    ]
    return ["worker", "speed", "share", *(key.replace("_", " ") for key in counts), "memory", "busy"], rows


def _epochs(plan: PlanSummary) -> Table:
    ours = plan.predicted_epoch_seconds

    def remark(seconds: float, fits: bool) -> str:
        if not fits:
            return "does not fit"
        return "faster: see --workers and mapping.strategy" if seconds < CLEARLY_FASTER * ours else ""

    rows = [
        [name, f"{seconds:.3g} s", f"{seconds / ours:.2f}x", remark(seconds, fits)]
        for name, seconds, fits in epoch_bars(plan)
    ]
    return ["plan", "predicted epoch", "relative", ""], rows
