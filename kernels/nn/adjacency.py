"""Sparse adjacency matrices as PyG passes them: `adj_t`, with a row for each destination."""

import torch
from torch import Tensor

from halograph.kernels import checks, indexing
from halograph.kernels.graph import Graph


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def checked(adj_t: Tensor) -> Tensor:
    """The matrix with repeated entries summed. Its entries, in stored order, are then the edges."""
    if adj_t.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(f"a sparse adjacency matrix must be COO, CSR or CSC, not {adj_t.layout}")
    if adj_t.dim() != 2 or adj_t.dense_dim():
        raise ValueError(
            f"a sparse adjacency matrix must have shape [destinations, sources], not {list(adj_t.shape)}: "
            "pass the edges' features as edge_attr"
        )
    return adj_t.coalesce() if adj_t.is_sparse else adj_t


def index_arrays(adj_t: Tensor) -> tuple[Tensor, ...]:
    if adj_t.is_sparse:
        return (adj_t._indices(),)
    if adj_t.layout == torch.sparse_csr:
        return adj_t.crow_indices(), adj_t.col_indices()
    return adj_t.ccol_indices(), adj_t.row_indices()


def graph_of(adj_t: Tensor) -> Graph:
    """torch does not check a sparse tensor's indices, so they are checked like any others."""
    (num_dst, num_src), arrays = adj_t.shape, index_arrays(adj_t)
    if adj_t.is_sparse:
        return Graph.from_edge_index(arrays[0].flip(0), (num_src, num_dst))
    offsets, others = checks.compressed_rows(*arrays)
    if adj_t.layout == torch.sparse_csr:
        return Graph.from_csr(offsets, others, num_src)
    sources = indexing.slot_rows(offsets.long(), len(others))
    return Graph.from_edge_index(torch.stack([sources, others.long()]), (num_src, num_dst))


def weights_of(adj_t: Tensor) -> Tensor | None:
    """The entries, or None where they are constant ones, which the kernels need not read."""
    values = adj_t.values()
    if not values.requires_grad and bool((values == 1).all()):
        return None
    return values if values.is_floating_point() else values.double()
