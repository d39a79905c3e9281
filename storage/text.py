"""Text as editors and spreadsheets save it."""

import codecs

from halograph.storage.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`: by its mark, else its zero bytes, else UTF-8 if that fits."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and letters.count(0) <= len(letters) / 20:
            return encoding
    return "utf-8" if is_utf8(head, whole=False) else "cp1252"


def is_utf8(raw: bytes, *, whole: bool = True) -> bool:
    """Without `whole`, the last character may be cut short."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(raw, final=whole)
    except UnicodeDecodeError:
        return False
    return True


def decode_text(raw: bytes, name: object) -> str:
    """A whole small file as text, with `\\n` for every line end. `name` is what an error calls the file."""
    encoding = detect_encoding(raw)
    if encoding == "utf-8" and not is_utf8(raw):
        encoding = "cp1252"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not valid {encoding} text at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} holds zero bytes, so it is damaged or not text. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
