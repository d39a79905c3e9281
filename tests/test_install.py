"""What is committed installs as a wheel and from a git URL, and runs away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.cli import halograph

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def pip(python, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--python", python, *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source, tmp_path, request):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        request.getfixturevalue("prefect")  # the other case starts its own server
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        pip(python, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        subprocess.run(["rm", "-rf", tmp_path / "clone"], check=True)
        [package] = tmp_path.glob("halograph-*.whl")
    pip(python, "install", "--no-deps", package)
    # The dependencies are lent, not downloaded again. A folder named in a .pth file brings no editable install along.
    [packages] = (tmp_path / "venv").glob("lib/python*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))

    where = halograph("-c", "import halograph.kernels as k; print(k.__file__)", program=python, cwd=tmp_path).stdout
    assert where.startswith(str(packages))
    result = halograph("demo", "--json", program=python.with_name("halograph"), cwd=tmp_path).json()
    assert len(result["workers"]) == 2
    assert result["metrics"]["test_accuracy"] > 0.9
