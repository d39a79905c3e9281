"""Freed results are reused, and nothing else is."""

import torch

from halograph.kernels import Graph, nn
from halograph.kernels.cpu import buffers, native

MEGABYTE = 1 << 20


def test_memory_is_reused_only_after_its_last_user_has_gone():
    tensor = native.empty(torch.float32, 3, MEGABYTE).fill_(1)
    address, users = tensor.data_ptr(), [tensor[1].detach(), tensor.numpy()]
    del tensor
    while users:
        native.empty(torch.float32, 3, MEGABYTE).fill_(2)
        assert (users.pop() == 1).all()
    assert native.empty(torch.bfloat16, 6, MEGABYTE).data_ptr() == address


def test_spare_memory_is_bounded_and_gives_way_to_other_sizes():
    tensors = [native.empty(torch.uint8, 40 * MEGABYTE) for _ in range(10)]
    tensors.clear()
    kept = sum(map(len, buffers._spare))
    assert buffers.KEPT_BYTES / 2 < kept <= buffers.KEPT_BYTES
    other = native.empty(torch.uint8, 100 * MEGABYTE)
    assert sum(map(len, buffers._spare)) + other.nbytes <= kept


def test_large_results_behave_as_ordinary_tensors(monkeypatch):
    torch.manual_seed(0)
    graph = Graph.from_edge_index(torch.randint(5000, (2, 9000)), 5000)
    x, layers = torch.randn(5000, 64, requires_grad=True), [nn.GCNConv(64, 64), nn.GATConv(64, 16, heads=4)]

    def step():
        out = layers[1](layers[0](x, graph).relu_(), graph)
        return out, *torch.autograd.grad(out.square().sum(), x)

    first, second = step(), step()
    monkeypatch.setattr(buffers, "SMALLEST_BYTES", 1 << 40)
    torch.testing.assert_close((first, second), (step(), step()), rtol=0, atol=0)
