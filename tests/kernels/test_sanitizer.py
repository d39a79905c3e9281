"""Builds the C++ with AddressSanitizer and runs the kernel tests on that build.

It compiles the AVX-512 kernels' source for AVX2, each 64-byte operation in parts, so they are tested on any x86 CPU.
"""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels/cpu/csrc"
KERNELS = ("attention", "activation", "aggregate", "block_gat", "combine", "compact", "dense", "dropout")
COMPILER = os.environ.get("CXX", "g++")
IS_X86 = platform.machine() == "x86_64"
LOAD = """
import importlib.util, sys, torch
spec = importlib.util.spec_from_file_location("halograph.kernels.cpu._native", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from halograph.kernels.cpu import native
assert native.load() is module
"""

pytestmark = pytest.mark.slow


def library(name):
    found = subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
    if not Path(found).is_absolute():
        pytest.skip(f"{COMPILER} has no {name}")
    return found


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs a Python program with the sanitized module in place of the installed one."""
    # libstdc++ is preloaded so that the sanitizer finds its exception functions inside a C program.
    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    folder, binding = tmp_path_factory.mktemp("sanitized"), Path(nanobind.source_dir())
    includes = [sysconfig.get_path("include"), nanobind.include_dir(), binding.parent / "ext/robin_map/include"]
    common = [COMPILER, "-std=c++17", "-fPIC", "-fopenmp", *(f"-I{path}" for path in includes)]
    checked = ["-fsanitize=address", "-g1", "-Og", "-Wno-psabi"]
    avx2 = ["-mavx2", "-mfma", "-mf16c"]
    sets = {"portable": []} | ({"avx2": avx2, "avx512": [*avx2, "-DWIDE_VECTORS"]} if IS_X86 else {})
    units = [
        *(
            [SOURCES / f"{kernel}.cpp", f"-DINSTRUCTION_SET={name}", *flags, *checked]
            for kernel in KERNELS
            for name, flags in sets.items()
            if name != "avx512" or kernel != "attention"
        ),
        [SOURCES / "module.cpp", *checked, *(["-DX86_KERNELS", "-DWIDE_VECTORS_ON_AVX2"] if IS_X86 else [])],
        [SOURCES / "indexing.cpp", *checked],
        [binding / "nb_combined.cpp", "-fno-strict-aliasing"],
    ]
    objects, module = [folder / f"{index}.o" for index in range(len(units))], folder / "_native.so"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda unit, out: subprocess.check_call([*common, "-c", *unit, "-o", out]), units, objects))
    subprocess.check_call([*common, "-shared", "-fsanitize=address", *objects, "-o", module])

    def run(program):
        command = [sys.executable, "-c", LOAD + program, module]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_the_kernels_touch_only_their_own_memory(sanitized):
    arguments = ["-q", "-x", "-s", "-p", "no:cacheprovider", "tests/kernels/test_cpu_kernels.py"]
    arguments += ["-k", "not (avx512 and (gat or dot) and not in_one_kernel)"]  # attention has no AVX-512 kernels
    done = sanitized(f"import pytest; sys.exit(pytest.main({arguments}))")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    assert "skipped" not in done.stdout or not IS_X86


def test_the_sanitizer_sees_a_read_past_a_tensor(sanitized):
    done = sanitized("""
x, out, words = torch.ones(3, 16), torch.ones(4, 16), torch.ones(4, dtype=torch.int32)
mask = (words.data_ptr(), words.data_ptr(), 0, 1.0)
module.dropout((module.InstructionSet.avx2, module.Dtype.float32, 1), 4, 16, x.data_ptr(), mask, out.data_ptr())
""")
    assert "heap-buffer-overflow" in done.stderr
