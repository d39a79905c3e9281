"""Graphs and tables that are already in memory, written as the files of a job."""

from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.storage.errors import InputError
from halograph.tasks.ingest.readers import arrays


def is_table(value: Any) -> bool:
    """Whether it is a DataFrame of pandas or Polars, an Arrow table, or anything else that hands its rows to Arrow."""
    is_series = len(getattr(value, "shape", ())) == 1
    return _is_pandas(value) or (hasattr(type(value), "__arrow_c_stream__") and not is_series)


def export_table(table: Any, path: Path, key: str) -> str:
    """Write Parquet. Equal tables give equal bytes, however they lie in memory, so the ingest stage is reused."""
    try:
        rows = _from_pandas(table, key) if _is_pandas(table) else pa.table(table)
        _check_distinct(rows.column_names, key)
        plain = pa.schema([(field.name, _without_views(field.type)) for field in rows.schema])
        pq.write_table(rows.cast(plain).combine_chunks(), path)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{key}: the {type(table).__name__} cannot be stored as a table: {error}") from error
    return str(path)


def export_graph(graph: Any, folder: Path) -> dict[str, Any]:
    """Write a DGL graph or PyG `Data` as Parquet, and give the `edges` and `nodes` entries of a job's data section.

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


def _is_pandas(value: Any) -> bool:
    return any(kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas") for kind in type(value).__mro__)


def _from_pandas(frame: Any, key: str) -> pa.Table:
    """Each named level of the index is a column too, unless there is a column of that name."""
    levels = [(name, at) for at, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
    columns = [(name, frame.index.get_level_values(at)) for name, at in levels] + list(frame.items())
    converted = []
    for name, values in columns:
        try:
            dense = values.sparse.to_dense() if hasattr(values, "sparse") else values
            converted.append(pa.array(dense, from_pandas=True))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InputError(
                f"{key}: the DataFrame's column {name!r} cannot be stored ({error}). Give its values one plain type, "
                "as with astype(str), or drop it."
            ) from error
    return pa.table(converted, names=[str(name) for name, _ in columns])


def _check_distinct(names: list[str], key: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{key}: the table has more than one column called {twice[0]!r}. Rename or drop one.")


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars hands text over as views, which not every release of Arrow can write or compute with."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    return pa.large_list(_without_views(kind.value_type)) if pa.types.is_large_list(kind) else kind


def _to_numpy(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return tensor
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
