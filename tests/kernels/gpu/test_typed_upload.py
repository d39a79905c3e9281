"""Typed blocks that are prepared on the host, and the typed layers on the GPU's kernels."""

import pytest
import torch

from halograph.kernels import dense
from halograph.kernels.csr import Cache
from halograph.kernels.gpu import upload
from support.typed_layers import KINDS, RICH, SIZES, graph_of, specified, trained_layer, typed_block, with_gradients


@pytest.fixture(autouse=True)
def dense_products_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dense, "is_native", lambda *tensors: False)


def sent(block, kind, device):
    packed = upload.pack([graph_of(block, torch.float32).with_stream(5).with_backend("gpu")], kind, torch.float32)
    return packed.unpack(packed.buffer.to(device, copy=True))[0]


@pytest.mark.parametrize("sizes", [SIZES, RICH], ids=["bare", "rich"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_layer_derives_nothing_from_a_packed_block(device, without_kernels, monkeypatch, kind, sizes):
    block = typed_block(sampled=True)
    if sizes is SIZES:
        block.features = block.edge_keys = None
    graph, layer = sent(block, kind, device), trained_layer(kind, sizes, dropout=0.3).to(device, torch.float32)
    x, lookup = torch.randn(block.num_src, 5, device=device, requires_grad=True), Cache.get

    def only_what_is_there(cache, key, build):
        assert key in cache, f"{key} had to be derived"
        return lookup(cache, key, build)

    monkeypatch.setattr(Cache, "get", only_what_is_there)
    assert with_gradients(layer(x, graph), layer, x=x)["x"].shape == x.shape


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS if torch.cuda.is_available() else ["sum", "max", "gat"])
def test_a_packed_typed_block_follows_the_specification(device, kind):
    block = typed_block(6, 4, 14, sampled=True)
    layer, x = trained_layer(kind, RICH), torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    expected = with_gradients(specified(layer, x, block), layer, x=x)
    layer, x = layer.to(device, torch.float32), x.detach().to(device, torch.float32).requires_grad_()
    got = with_gradients(layer(x, sent(block, kind, device)), layer, x=x)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)
