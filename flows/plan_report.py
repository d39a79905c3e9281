"""The plan, for people."""

from collections.abc import Mapping
from typing import Any

from halograph.flows.terminal import print_table


def print_plan(result: Mapping[str, Any]) -> None:
    plan = result["plan"]
    timings = ", ".join(f"{method} {s * 1e3:.3g} ms" for method, s in plan["layer_seconds_by_ordering"].items())
    hit_rate = plan["predicted_hit_rate"]
    print(f"\nGraph     {', '.join(f'{count:,} {name}' for name, count in result['graph'].items())}")
    print(f"Ordering  {plan['ordering']}" + (f" (one layer: {timings})" if timings else ""))
    print(f"Mapping   {plan['strategy']}: {plan['edge_cut']:.1%} of edges cut, {plan['halo_rows']:,} halo rows")
    print(f"Cache     {plan['cache_policy']}" + ("" if hit_rate is None else f": predicted hit rate {hit_rate:.0%}"))
    print()
    columns = ("nodes", "edges", "halo_rows", "cached_rows")
    rows = [[w["name"], f"{w['speed']:.2f}", *(f"{w.get(key, 0):,}" for key in columns)] for w in result["workers"]]
    print_table(["worker", "speed", *(column.replace("_", " ") for column in columns)], rows)
