"""Typed graphs and related tables, with nothing set but the tables, the target and `model.type: auto`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.quality.pairs import AutoCase, Sections, scores_of_cases
from benchmarks.quality.report import Report

Tables = Callable[[Path, Path], Sections]
# By table: its id, its references, and its features. The ids, names and codes that are left out say nothing more.
RACING = {
    "circuits": ("circuitId", (), ["country", "lat", "lng", "alt"]),
    "constructors": ("constructorId", (), ["nationality"]),
    "drivers": ("driverId", (), ["dob", "nationality"]),
    "races": ("raceId", ("circuit",), ["year", "round", "name"]),
    "results": ("resultId", ("race", "driver", "constructor"), None),
    "qualifying": ("qualifyId", ("race", "driver", "constructor"), None),
    "driver_standings": ("driverStandingsId", ("race", "driver"), None),
    "constructor_standings": ("constructorStandingsId", ("race", "constructor"), None),
    "constructor_results": ("constructorResultsId", ("race", "constructor"), None),
}


def hgb(name: str, target: str, others: Sequence[str], **more_edges: tuple[str, str]) -> Tables:
    """As published: the `features` of each type that has them, and no text. `TARGET_OTHER` holds the edges."""

    def sections(tables: Path, _: Path) -> Sections:
        def path(table: str) -> dict[str, str]:
            return {"path": str(tables / name / f"{table}.parquet")}

        ends = {f"{target}_{other}": (target, other) for other in others} | more_edges
        edges = {table: path(table) | {"src_type": src, "dst_type": dst} for table, (src, dst) in ends.items()}
        data = {"node_types": {table: path(table) for table in (target, *others)}, "edge_types": edges}
        return {"task": "node_classification", "data": data, "target": {"type": target}}

    return sections


def racing(labels: str, task: str = "node_classification", **more: Sections) -> Tables:
    def sections(tables: Path, _: Path) -> Sections:
        folder, types = tables / "rel-f1", {}
        for name, (key, references, features) in RACING.items():
            types[name] = {"path": str(folder / "relbench_view" / f"{name}.parquet"), "id": key}
            types[name] |= {"features": features} if features else {}
            if references:
                types[name] |= {"time": "date", "references": {f"{other}Id": f"{other}s" for other in references}}
        target = {"type": "drivers", "path": str(folder / "tasks" / f"driver-{labels}.parquet"), "id": "driverId"}
        return {"task": task, "data": {"node_types": types, "fill": "mean"}, "target": target, **more}

    return sections


_ACM = hgb("hgb-acm", "paper", ("author", "subject", "term"), paper_cites_paper=("paper", "paper"))
TABLE_CASES = {
    "hgb-acm": AutoCase(_ACM, "accuracy", 0.930, seeds=3),  # with one class a paper, that is the micro F1
    "hgb-imdb": AutoCase(hgb("hgb-imdb", "movie", ("actor", "director", "keyword")), "micro_f1", 0.665, seeds=3),
    "rel-f1-dnf": AutoCase(racing("dnf"), "roc_auc", 0.726, seeds=3),
    "rel-f1-top3": AutoCase(racing("top3"), "roc_auc", 0.755, seeds=3),
    "rel-f1-position": AutoCase(racing("position", "node_regression"), "mae", 4.05, seeds=3),
}


def tables(names: Sequence[str], data: Path, folder: Path) -> Report:
    return scores_of_cases({name: TABLE_CASES[name] for name in names}, data, folder)
