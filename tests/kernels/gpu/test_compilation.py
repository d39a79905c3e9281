import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from halograph.kernels import gpu

SHARED_BYTES = 99 * 1024  # the most for one program on the smaller Ampere and Ada chips


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_without_spills(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_ahead.py")
    output = subprocess.check_output([sys.executable, script, capability], env=environment, text=True)
    compiled = [json.loads(line) for line in output.splitlines()]

    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert {entry["kernel"] for entry in compiled} == set(re.findall(r"@kernel\ndef (\w+)", source))
    for entry in compiled:
        assert entry["spilled_bytes"] == 0, entry
        assert entry["shared_bytes"] <= SHARED_BYTES, entry
        assert entry["atomics"] == 0, entry
        assert (entry["matrix_instructions"] > 0) == entry["kernel"].startswith("_tile"), entry
