import pytest

from halograph.kernels.dgl_backend import require_dgl


@pytest.fixture
def dgl():
    try:
        return require_dgl()
    except ImportError as error:
        pytest.skip(str(error))
