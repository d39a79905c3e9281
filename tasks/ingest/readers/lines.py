"""A text file in any encoding and with any line ends, as blocks of whole UTF-8 lines."""

import codecs
from collections.abc import Iterator
from typing import IO

from halograph.storage.errors import InputError
from halograph.storage.text import detect_encoding, is_utf8
from halograph.tasks.ingest.limits import MAX_LINE_BYTES
from halograph.tasks.ingest.readers.files import InputFile, open_bytes

BLOCK_BYTES = 4 << 20
_HEAD_BYTES = 1 << 20


def text_blocks(file: InputFile, encoding: str | None, key: str) -> Iterator[bytes]:
    """Each block ends with `\\n`, the only line end left."""
    with open_bytes(file) as (stream, _):
        yield from _blocks(stream, file.name, encoding, key, BLOCK_BYTES)


def text_head(file: InputFile, encoding: str | None, key: str) -> tuple[str, float]:
    """The first lines, and how many times as long the whole file seems to be."""
    with open_bytes(file) as (stream, raw):
        head = b""
        for block in _blocks(stream, file.name, encoding, key, _HEAD_BYTES // 4):
            head += block
            if len(head) >= _HEAD_BYTES and head.count(b"\n") >= 4:
                return head.decode(), file.size / max(raw.tell(), 1)
        return head.decode(), 1.0


def _blocks(stream: IO[bytes], name: str, encoding: str | None, key: str, size: int) -> Iterator[bytes]:
    chunk = stream.read(max(size, 4096))
    codec = encoding or detect_encoding(chunk)
    # Without a mark, UTF-8 and Windows-1252 look alike until the first letter beyond ASCII, however late it comes.
    undecided = encoding is None and codec in ("utf-8", "cp1252")
    decoder = None if undecided else codecs.getincrementaldecoder(codec)()
    advice = f"Save it as UTF-8, or set {key}.encoding."
    rest, line = b"", 1
    while True:
        last = not chunk
        try:
            text = rest + (decoder.decode(chunk, last).encode() if decoder else chunk)
            held = b"\r" if text.endswith(b"\r") and not last else b""  # its `\n` may start the next chunk
            if b"\r" in text:
                text = text.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if last and (text := text.rstrip(b"\x1a")):  # DOS ended files with this byte
                text += b"\n"
            end = text.rfind(b"\n") + 1
            block, rest = text[:end], text[end:] + held
            if decoder is None and not block.isascii():
                if undecided and not is_utf8(block):
                    codec = "cp1252" if block.decode(errors="ignore").isascii() else "utf-8"
                elif undecided:
                    codec = "utf-8"
                undecided = False
                block = block.decode(codec).encode()
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            at = line + before.count(b"\n")
            raise InputError(f"{name} is not valid {codec} text near line {at:,}. {advice}") from None
        if b"\0" in text:
            at = line + text.count(b"\n", 0, text.index(b"\0"))
            raise InputError(
                f"{name} has zero bytes in line {at:,}, so it is damaged or in a format that Halograph does not read. "
                "Export it again, as CSV or Parquet."
            )
        if max(len(rest), block.find(b"\n")) > MAX_LINE_BYTES:
            raise InputError(f"{name} has a line over {MAX_LINE_BYTES >> 20} MiB after line {line - 1:,}. Use Parquet.")
        if block:
            # Files that were joined end to end each bring their mark.
            yield block if block.isascii() else block.removeprefix(codecs.BOM_UTF8).replace(b"\n\xef\xbb\xbf", b"\n")
            line += block.count(b"\n")
        if last:
            return
        chunk = stream.read(size)
