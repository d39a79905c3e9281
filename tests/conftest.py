import os
from pathlib import Path

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real graphs, which are other people's data and so not part of the repository."""
    folder = os.environ.get("HALOGRAPH_DATA")
    if not folder:
        pytest.skip("set HALOGRAPH_DATA to the folder of real graphs")
    return Path(folder).resolve()
