import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.storage.keys import node_keys


def plain_key(text):
    raw, mask = text.encode(), 2**64 - 1
    state = (len(raw) + 1) * 0x9E3779B97F4A7C15 & mask
    for start in range(0, max(len(raw), 1), 8):
        state ^= int.from_bytes(raw[start : start + 8], "little")
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & mask
        state = (state ^ state >> 27) * 0x94D049BB133111EB & mask
        state ^= state >> 31
    return state - (state >> 63 << 64)


def test_keys_never_change():
    """Hash splits and every random draw follow the keys, so new values would change users' results."""
    assert node_keys(pa.array(["0", "007", "José", "a-rather-longer-identifier"])).tolist() == [
        -553538045758183112,
        -2557099913555093098,
        4964761073231430778,
        -6514743200886482451,
    ]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.text(max_size=30), min_size=1))
def test_a_key_depends_on_its_own_text_alone(texts):
    assert node_keys(pa.array(texts)[1:]).tolist() == [plain_key(text) for text in texts[1:]]


def test_an_integer_has_the_key_of_its_text_and_keys_are_evenly_spread():
    keys = node_keys(pa.array(np.arange(-5, 200_000)))
    assert (keys[0], keys[-1]) == (plain_key("-5"), plain_key("199999"))
    assert len(np.unique(keys)) == len(keys)
    assert np.abs(np.unpackbits(keys.view(np.uint8)).reshape(-1, 64).mean(axis=0) - 0.5).max() < 0.005
