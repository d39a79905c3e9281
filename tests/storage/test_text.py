import pytest

from halograph.storage.errors import InputError
from halograph.storage.text import decode_text

TEXT = "name: café €\ndata: {}\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_encoding_and_line_end(encoding, end):
    assert decode_text(TEXT.replace("\n", end).encode(encoding), "job.yaml") == TEXT


def test_a_last_windows_letter_is_not_taken_for_cut_off_utf8():
    assert decode_text(b"caf\xe9", "job.yaml") == "café"


@pytest.mark.parametrize("raw", [b"name: a\0\0\0\0\0\0\0", b"\x81\x8d", TEXT.encode("utf-16")[:-1]])
def test_what_is_not_text_is_named(raw):
    with pytest.raises(InputError, match=r"job\.yaml"):
        decode_text(raw, "job.yaml")
