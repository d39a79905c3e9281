"""Compiles the kernels for a GPU that need not be there, and prints what each needs, as one JSON object a line.

    python tests/kernels/gpu/compile_ahead.py 80 [WORD]

The launchers run on CPU tensors with each launch turned into a compilation, so these are the very specialisations that
a GPU would get. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from halograph.kernels.backend import Attention, accumulation_dtype
from halograph.kernels.csr import Matrix
from halograph.kernels.gpu import attention, dropout, extreme, samples, spmm, tile_attention, tile_spmm
from halograph.kernels.hashing import feature_mask, words_of_edges

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
CSR = samples.pattern(torch.device("cpu"))
MASK = feature_mask(torch.arange(samples.COLUMNS), 0.5, stream=0)
KEYED_MASK = replace(MASK, edge_words=words_of_edges(torch.arange(CSR.num_edges)))


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def product(width, dtype, factors):
    vector = torch.zeros(CSR.num_edges, dtype=accumulation_dtype(dtype))
    matrix = Matrix(CSR, *[vector if factors else None] * 4)
    return matrix, torch.zeros(samples.COLUMNS, width, dtype=dtype), vector if factors else None


def rows(width, dtype, layout):
    matrix, x, bias = product(width, dtype, factors=True)
    spmm.spmm(matrix, x, bias, layout)
    spmm.edge_dot(CSR, x, x, layout)
    extreme.extreme_backward(CSR, *extreme.extreme(CSR, x, width % 2 == 0, layout), layout)
    dropout.dropout(x, MASK)


def problem_of(score, heads, channels, dtype, edges, mask):
    wide = accumulation_dtype(dtype)
    value = torch.zeros(samples.COLUMNS, heads, channels, dtype=dtype)
    terms = value[..., 0].to(wide) if score == "gat" else value
    source, att = (None, value[0].to(wide)) if score == "gatv2" else (terms, None)
    return Attention(score, value, source, terms, terms if edges else None, att, 0.2, mask)


def attend(score, heads, channels, dtype, layout, extras):
    mask = KEYED_MASK if "keys" in extras else MASK if "dropout" in extras else None
    problem = problem_of(score, heads, channels, dtype, "edges" in extras, mask)
    out, log_sum = attention.attention(CSR, problem, layout)
    attention.attention_backward(CSR, problem, out, log_sum, out, layout, layout)


def tiled_product(width, dtype, factors):
    tile_spmm.spmm(*product(width, dtype, factors))


def tiled_attend(heads, channels, dtype, mask):
    problem = problem_of("dot", heads, channels, dtype, False, MASK if mask else None)
    out, log_sum = tile_attention.attention(CSR, problem)
    tile_attention.attention_backward(CSR, problem, out, log_sum, out)


CASES = [
    (rows, 64, F32, "neighbours"),
    (rows, 47, BF16, "features"),
    (rows, 300, F64, "neighbours"),
    (rows, 1, F16, "features"),
    *[(attend, score, 4, 16, F32, "neighbours", "") for score in ("gat", "gatv2", "dot")],
    (attend, "gat", 8, 8, BF16, "features", "edges dropout keys"),
    (attend, "gatv2", 1, 47, F16, "features", "edges dropout"),
    (attend, "gatv2", 2, 300, F32, "neighbours", "edges dropout keys"),
    (attend, "dot", 3, 7, F64, "neighbours", "edges dropout keys"),
    (attend, "dot", 2, 1, F32, "features", "edges dropout"),
    (attend, "dot", 4, 16, F32, "features", "dropout keys"),
    (tiled_product, 64, F32, False),
    (tiled_product, 300, F32, True),
    (tiled_product, 7, BF16, True),
    (tiled_attend, 4, 16, F32, False),
    (tiled_attend, 4, 16, F32, True),
    (tiled_attend, 2, 32, F16, True),
    (tiled_attend, 1, 47, F32, True),
    (tiled_attend, 2, tile_attention.WIDEST_HEAD, F32, True),
]


def describe(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    sizes = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "triton": triton.__version__,
        "registers": sizes["REG"],
        "spilled_bytes": sizes["STACK"] + sizes["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
        "matrix_instructions": len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)),
        "atomics": len(re.findall(r"\s(?:atom|red)\.", ptx)),
    }


def main(capability, word=""):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    compiled = []
    JITFunction.__getitem__ = lambda self, grid: lambda *a, **k: compiled.append(self.warmup(*a, grid=grid, **k))
    for function, *arguments in CASES:
        case = " ".join(map(str, [function.__name__, *arguments]))
        if word in case and (int(capability) >= 80 or not case.startswith("tiled")):  # as `backend.has_tf32` decides
            compiled.clear()
            function(*arguments)
            for kernel in dict.fromkeys(compiled):
                print(json.dumps({"case": case, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
