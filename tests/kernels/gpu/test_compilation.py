import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from halograph.kernels import gpu

# The most for one program: on Turing, and on the smaller Ampere and Ada chips.
SHARED_BYTES = {"75": 64 * 1024, "80": 99 * 1024, "90": 99 * 1024}
ROOT = Path(__file__).resolve().parents[3]
PIN = Path(__file__).with_name("cuda-triton.txt").read_text()
CUDA_TRITON = ROOT / "build" / "cuda-triton"


def pinned(package, text):
    return re.search(rf"\b{package}==([\d.]+)", text)[1]


def test_the_triton_to_compile_with_belongs_to_the_pinned_torch():
    constraints = (ROOT / "constraints.txt").read_text()
    assert pinned("torch", PIN) == pinned("torch", constraints), "look up the new torch's Triton for cuda-triton.txt"


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_without_spills(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if CUDA_TRITON.is_dir():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CUDA_TRITON), os.environ.get("PYTHONPATH")]))
    script = Path(__file__).with_name("compile_ahead.py")
    output = subprocess.check_output([sys.executable, script, capability], env=environment, text=True)
    compiled = [json.loads(line) for line in output.splitlines()]

    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    names = re.findall(r"@kernel\ndef (\w+)", source)
    expected = {name for name in names if capability != "75" or not name.startswith("_tile")}
    assert {entry["kernel"] for entry in compiled} == expected
    for entry in compiled:
        assert not CUDA_TRITON.is_dir() or entry["triton"] == pinned("triton", PIN), "run `make test-slow` to update it"
        assert entry["spilled_bytes"] == 0, entry
        assert entry["shared_bytes"] <= SHARED_BYTES[capability], entry
        assert entry["atomics"] == 0, entry
        assert (entry["matrix_instructions"] > 0) == entry["kernel"].startswith("_tile"), entry
