"""A DGL graph or PyG `Data` that is already in memory, written as the tables of a job."""

from pathlib import Path
from typing import Any

from halograph.storage.errors import InputError
from halograph.tasks.ingest.readers import arrays


def export_graph(graph: Any, folder: Path) -> dict[str, Any]:
    """Write Parquet files, and give the `edges` and `nodes` entries of a job's data section.

    A node's id is its index. Features, labels, masks and edge weights are found under their usual names; any other
    node tensor becomes a column that a job can name.
    """
    typed = len(graph.ntypes) > 1 or len(graph.etypes) > 1 if hasattr(graph, "ntypes") else hasattr(graph, "node_types")
    if typed:
        raise InputError("The graph has several node or edge types. Convert it with `to_homogeneous` first.")
    if hasattr(graph, "ndata"):
        count, (source, target) = graph.num_nodes(), graph.edges()
        node_data, edge_data = dict(graph.ndata), dict(graph.edata)
    elif getattr(graph, "edge_index", None) is not None:
        count, (source, target) = graph.num_nodes, graph.edge_index
        tensors = {key: value for key, value in graph.to_dict().items() if getattr(value, "shape", ())}
        edge_data = {key: value for key, value in tensors.items() if key.startswith(("edge", "weight"))}
        node_data = {key: value for key, value in tensors.items() if key not in edge_data}
    else:
        raise InputError(f"The graph is a {type(graph).__name__}. Pass a DGL graph, or a PyG Data with `edge_index`.")

    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    edges = {"src": source, "dst": target}
    if weight := arrays.pick(edge_data, arrays.WEIGHT_ARRAYS):
        edges["weight"] = edge_data[weight]
    arrays.write_arrays(
        folder / arrays.EDGES_FILE, {key: _to_numpy(value) for key, value in edges.items()}, "The graph"
    )

    roles = arrays.node_arrays(node_data)
    columns = {column: node_data[key] for column, key in roles.items()}
    for key, values in node_data.items():
        # DGL's own `_ID` and `_TYPE` are bookkeeping, and would pass for features.
        if key not in (*roles.values(), *roles, "id") and not key.startswith("_") and len(values) == count:
            columns[key] = values
    arrays.write_nodes(folder, count, {key: _to_numpy(value) for key, value in columns.items()}, "The graph")
    return {
        "edges": {"path": str(folder / arrays.EDGES_FILE)} | ({"weight": "weight"} if weight else {}),
        "nodes": {"path": str(folder / arrays.NODES_FILE)},
    }


def _to_numpy(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return tensor
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
