import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_about_torchs_own_plans():
    with warnings.catch_warnings():
        for words in ("Sparse (CS|invariant)", "`torch.jit", "Converting sparse tensor", "The usage of `scatter"):
            warnings.filterwarnings("ignore", words)
        yield
