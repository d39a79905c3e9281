"""What types and times change in a job file as it is read."""

import re
from collections.abc import Mapping
from typing import Any

from halograph.flows.config.settings_file import flatten
from halograph.storage.pairs import NODES
from halograph.storage.settings.data import AUTO
from halograph.storage.settings.graph_types import GraphTypes
from halograph.storage.settings.job import Job
from halograph.trainer.objectives import example_unit

_TIME_KEY = re.compile(r"data\.(nodes|edges|(node|edge)_types\.[^.]+)\.time")
_TYPED_KEYS = ("node_types", "edge_types", "src_type", "dst_type", "references", "time")


def typed_defaults(tree: Mapping[str, Any]) -> dict[str, str]:
    """GCN would ignore the types, and only sampling can honour time. Other keys are checked against these."""
    given = {key: value for key, value in flatten(tree).items() if value is not None}
    has_times = any(_TIME_KEY.fullmatch(key) and value != AUTO for key, value in given.items())
    is_typed = any(key.startswith(("data.node_types.", "data.edge_types.")) for key in given)
    defaults = {"model.type": "sage"} if is_typed or has_times else {}
    defaults |= {"train.mode": "sampled"} if has_times else {}
    # A section that is not a map is left as it is, to be refused.
    return {key: x for key, x in defaults.items() if key not in given and key.partition(".")[0] not in given}


def as_plain_job(tree: Mapping[str, Any], job: Job) -> dict[str, Any] | None:
    """The file of the plain job, where `job` has one type of nodes, one of edges, and nothing that needs types."""
    if not job.data.is_typed or job.data.has_times:
        return None
    types = GraphTypes.of(job.data)
    if len(types.nodes) > 1 or len(types.edges) != 1 or any(each.references for each in types.nodes.values()):
        return None
    data = _without_types(tree["data"])
    for plain, typed in (("nodes", "node_types"), ("edges", "edge_types")):
        for entry in filter(None, (tree["data"].get(typed) or {}).values()):
            data[plain] = _without_types(entry)
    if example_unit(job.task) == NODES:
        data["edges"]["undirected"] = True  # every edge type gets its reverse
    target = {key: value for key, value in (tree.get("target") or {}).items() if key != "type"}
    has_target = job.target is not None and (job.target.path or job.target.negatives)
    others = {key: value for key, value in tree.items() if key != "target"}
    return others | {"data": data} | ({"target": target} if has_target else {})


def _without_types(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _TYPED_KEYS}
