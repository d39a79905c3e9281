"""The first release, installed beside today's code so that a benchmark can run both on the same libraries."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

COMMIT = "cff530d"
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "release"


def release_python() -> Path:
    """Its interpreter, with the `halograph` command beside it. The first call builds it from git's history."""
    python, finished = FOLDER / "env" / "bin" / "python", FOLDER / "installed"
    if not finished.exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        _install(python)
        finished.touch()
    return python


def _install(python: Path) -> None:
    print(f"Installing release {COMMIT} in {FOLDER}", file=sys.stderr)
    source, environment = FOLDER / "source", python.parents[1]
    source.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "--extract"], cwd=source, input=archive, check=True)
    venv.create(environment, symlinks=True)
    # Python reads no `.pth` files in a folder that is added this way, so today's editable install stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(environment)}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib") + "\n")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *options, source], check=True)
