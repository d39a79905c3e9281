"""One kernel and one collective, each against a known answer."""

import torch

from halograph.kernels import Graph, nn
from halograph.trainer.distributed.transport import Transport


def self_check(transport: Transport) -> dict[str, str | None]:
    """What is wrong with each, or None. A collective."""
    torch.manual_seed(0)
    graph = Graph.from_edge_index(torch.randint(64, (2, 512)), num_nodes=64)
    conv, x = nn.GCNConv(20, 20), torch.randn(64, 20)
    expected = conv(x, graph.with_backend("reference"))
    got = conv.to(transport.device)(x.to(transport.device), graph.to(transport.device)).cpu()
    error = (got - expected).abs().max().item()

    total = transport.sum(torch.tensor([transport.rank + 1.0], device=transport.device)).item()
    expected_total = transport.size * (transport.size + 1) / 2
    return {
        "kernel": None if error < 1e-3 else f"GCNConv is {error:.3g} off its reference",
        "collective": None if total == expected_total else f"a sum over ranks gave {total}, not {expected_total}",
    }
