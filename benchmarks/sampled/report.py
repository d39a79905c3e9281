"""The benchmark's results as Markdown. They are keyed by paths such as `time/SYSTEM/VARIANT/NETWORK/GRAPH/MODEL`."""

from statistics import geometric_mean, mean, median
from typing import Any

from benchmarks.sampled.cases import ALL, APPROXIMATE, DISTANT, NETWORKS, SHAPED, WITHOUT
from benchmarks.sampled.dense_graph import NAME as DENSE
from halograph.flows.reports.markdown import table

Results = dict[str, Any]


def report(results: Results) -> str:
    if "machine" not in results:
        return "Nothing has been measured yet."
    sections = [f"Emulated on {results['machine']}.", *(_epochs(results, network) for network in NETWORKS)]
    sections += [_learning(results), _contributions(results), _latency(results), _uniform(results)]
    sections += [_predictions(results), _slowdown(results), _approximate(results)]
    return "\n\n".join(sections)


def _under(results: Results, prefix: str, suffix: str = "") -> Results:
    return {
        key.removeprefix(prefix): v for key, v in results.items() if key.startswith(prefix) and key.endswith(suffix)
    }


def _both(heading: str) -> list[str]:
    return [f"DistDGL {heading}", f"Halograph {heading}"]


def _pairs(results: Results, network: str) -> dict[str, tuple[Any, Any]]:
    """By graph and model: our timing, and DistDGL's with the number of sampler processes that suits it better."""
    pairs = {}
    for name, ours in _under(results, f"time/halograph/{ALL}/{network}/").items():
        if theirs := _under(results, "time/distdgl/", f"/{network}/{name}"):
            best = min(theirs, key=lambda key: theirs[key]["seconds"])
            pairs[name] = ours, theirs[best] | {"samplers": best.partition("/")[0]}
    return pairs


def _epochs(results: Results, network: str) -> str:
    pairs = _pairs(results, network)
    rows = [
        [
            *name.split("/"),
            f"{theirs['seconds']:.2f}",
            f"{ours['seconds']:.2f}",
            f"{theirs['seconds'] / ours['seconds']:.1f}x",
            *(f"{run['bytes'] / 1e6:.1f}" for run in (theirs, ours)),
            theirs["samplers"],
            ", ".join(ours["techniques"]),
        ]
        for name, (ours, theirs) in pairs.items()
    ]
    ratios: dict[str, list[float]] = {}
    for name, (ours, theirs) in pairs.items():
        group = "the generated dense graph" if name.startswith(f"{DENSE}/") else "real graphs"
        ratios.setdefault(group, []).append(theirs["seconds"] / ours["seconds"])
    means = "".join(f"\n- {group}: {geometric_mean(each):.2f}x" for group, each in ratios.items())
    headings = ["graph", "model", *_both("(s)"), "speed-up", *_both("(MB)"), "DistDGL sampler processes", "routes"]
    return f"An epoch, {network} ({NETWORKS[network]}), as geometric means:{means}\n\n{table(headings, rows)}"


def _test_score(runs: list[Any]) -> float:
    """In points, at each run's best validation epoch."""
    return 100 * mean(max(run, key=lambda epoch: epoch["val"])["test"] for run in runs)


def _learning(results: Results) -> str:
    rows = []
    for name, timings in _pairs(results, SHAPED).items():
        theirs = _under(results, "scores/distdgl/", f"/{name}")
        if not theirs or not all(f"scores/exact/{key}" in results for key in theirs):
            continue
        runs = [[results[f"scores/exact/{key}"] for key in theirs], list(theirs.values())]
        curves = [[mean(epoch["val"] for epoch in epochs) for epochs in zip(*each, strict=True)] for each in runs]
        target, reached = min(map(max, curves)) - 0.01, []
        for curve, timing in zip(curves, timings, strict=True):
            epochs = 1 + next(number for number, score in enumerate(curve) if score >= target)
            training = sum((timing["warm_seconds"] + [timing["seconds"]] * epochs)[:epochs])
            total = timing["planning"] + timing["profiling"] + training
            reached.append((f"{total:.1f}", f"{training:.1f}", str(epochs)))
        scores = [f"{_test_score(each):.1f}" for each in runs]
        figures = [figure for ours, peers in zip(*reached, strict=True) for figure in (peers, ours)]
        rows.append([*name.split("/"), *scores[::-1], f"{100 * target:.1f}", *figures])
    to_target = [*_both("total (s)"), *_both("training (s)"), *_both("epochs")]
    return table(["graph", "model", *_both("test score"), "target", *to_target], rows)


def _contributions(results: Results) -> str:
    whole = _under(results, f"time/halograph/{ALL}/{SHAPED}/")
    without = [_under(results, f"time/halograph/{left_out}/{SHAPED}/") for left_out in WITHOUT]
    ratios = {n: [each[n]["seconds"] / whole[n]["seconds"] for each in without] for n in whole if n in without[-1]}
    rows = [[*name.split("/"), *(f"{ratio:.2f}x" for ratio in row)] for name, row in ratios.items()]
    rows += [
        ["geometric mean", "", *(f"{geometric_mean(column):.2f}x" for column in zip(*ratios.values(), strict=True))]
    ]
    return table(["graph", "model", *(f"without {left_out}" for left_out in WITHOUT)], rows)


def _two_ways(results: Results, first: str, second: str) -> list[list[str]]:
    """For each graph and model: the seconds under two prefixes, and how many times faster the second is."""
    one, other = _under(results, first), _under(results, second)
    pairs = {name: (one[name]["seconds"], other[name]["seconds"]) for name in one if name in other}
    return [[*name.split("/"), f"{a:.3f}", f"{b:.3f}", f"{a / b:.2f}x"] for name, (a, b) in pairs.items()]


def _latency(results: Results) -> str:
    rows = _two_ways(results, "latency/pipelining/", f"latency/{ALL}/")
    headings = ["graph", "model", "without pipelining (s)", "with (s)", "gain"]
    return f"An epoch on a link with latency ({DISTANT}):\n\n{table(headings, rows)}"


def _uniform(results: Results) -> str:
    rows = _two_ways(results, "uniform/equal/", "uniform/auto/")
    for row in rows:  # where the plans are the same, the speed-up shows the noise of the timing
        equal, auto = (results[f"uniform/{plan}/{row[0]}/{row[1]}"] for plan in ("equal", "auto"))
        row.append("the same" if auto["predicted"] == equal["predicted"] else ", ".join(auto["techniques"]) or "shares")
    headings = ["graph", "model", "equal parts (s)", "auto (s)", "speed-up", "auto's plan"]
    return f"On the uniform cluster:\n\n{table(headings, rows)}"


def _predictions(results: Results) -> str:
    groups = {"the uniform cluster": "uniform/", **{each: f"time/halograph/{ALL}/{each}/" for each in NETWORKS}}
    rows = []
    for label, prefix in groups.items():
        if errors := [run["predicted"] / run["seconds"] - 1 for run in _under(results, prefix).values()]:
            figures = median(map(abs, errors)), max(map(abs, errors)), median(errors)
            rows.append([label, str(len(errors)), *(f"{figure:.0%}" for figure in figures)])
    return table(["predicted epoch time on", "runs", "median error", "largest", "median bias"], rows)


def _slowdown(results: Results) -> str:
    figures = {"seconds": ("{:.2f}", 1), "share": ("{:.0%}", 1), "sent": ("{:.1f}", 1e6)}
    runs = _under(results, "slowdown/")
    rows = [
        [name, figure, *(form.format(epoch[figure] / unit) for epoch in epochs)]
        for figure, (form, unit) in figures.items()
        for name, epochs in runs.items()
    ]
    numbers = [str(number + 1) for number in range(max(map(len, runs.values()), default=0))]
    about = "By epoch: seconds, the share of cached rows from across the slowed link, and the MB of rows that crossed."
    return f"{about}\n\n{table(['behind the link/policy', 'figure', *numbers], rows)}"


def _approximate(results: Results) -> str:
    rows = []
    for name in _under(results, f"scores/{list(APPROXIMATE)[-1]}/0/"):
        for label in APPROXIMATE:
            runs = list(_under(results, f"scores/{label}/", f"/{name}").values())
            sizes = (mean(epoch[key] for run in runs for epoch in run) / 1e6 for key in ("row_bytes", "slow_bytes"))
            rows.append([*name.split("/"), label, f"{_test_score(runs):.2f}", *(f"{size:.3g}" for size in sizes)])
    return table(["graph", "model", "setting", "test", "rows, MB an epoch", "of them between sites"], rows)
