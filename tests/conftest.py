import ast
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent))  # some tests use the benchmarks' modules
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
# No test may write to the servers of whoever runs it.
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
    os.environ.pop(name, None)

# A shell's background jobs ignore Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# PyG 2.8.1 cannot make a layer on Python 3.15, and these compare our layers with PyG's.
if sys.version_info >= (3, 15):
    collect_ignore = ["kernels/pyg", "kernels/test_inputs.py", "kernels/test_layers.py"]

# Threads stand in for workers in many tests, and NumPy parses each .npy header. Older Pythons cannot parse in two
# threads at once.
if sys.version_info < (3, 11, 8):
    _parse, _parsing = ast.parse, threading.RLock()

    def _parse_in_turn(*arguments, **options):
        with _parsing:
            return _parse(*arguments, **options)

    ast.parse = _parse_in_turn


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs, which are other people's data and so not part of the repository."""
    folder = os.environ.get("HALOGRAPH_DATA")
    if not folder:
        pytest.skip("set HALOGRAPH_DATA to the folder of real graphs")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """One server for the whole session, as each takes many seconds to start."""
    from support.servers import PrefectServer

    with PrefectServer(tmp_path_factory.mktemp("prefect")) as server:
        yield server


@pytest.fixture
def prefect(prefect_server, monkeypatch):
    """Runs started by this test report to the session's server."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.url)
    return prefect_server
