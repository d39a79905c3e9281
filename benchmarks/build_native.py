"""Builds the C++ modules into the source folders, offline, unless this Python can import them already.

python -m benchmarks.build_native

It needs CMake, a C++17 compiler with OpenMP, Python's headers and the `nanobind` package.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULES = (
    "kernels.cpu._native",
    "trainer._sampler",
    "trainer._routing",
    "trainer._packing",
    "trainer._mesh",
    "tasks._graph",
)


def main():
    if all(importlib.util.find_spec(f"halograph.{name}") for name in MODULES):
        print("The C++ modules are built already.")
        return
    folder = ROOT / "build" / f"native-{sys.implementation.cache_tag}"
    try:
        import nanobind

        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
        for arguments in (
            ["-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options],
            ["--build", folder, "--parallel", str(len(os.sched_getaffinity(0)))],
            ["--install", folder, "--prefix", ROOT / "build" / "source"],  # where the Makefile links `halograph`
        ):
            subprocess.run(["cmake", *arguments], check=True)
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot build the C++ modules: {error}. {__doc__.splitlines()[-1]}")


if __name__ == "__main__":
    main()
