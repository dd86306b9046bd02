"""The lines of a text file, gzipped or not, in the encodings that spreadsheets save."""

import gzip
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import chardet

from layerkeep.system.errors import LayerkeepError, explaining, warn

MAX_FIELD = 1_000_000
MAX_LINE = 10 * MAX_FIELD
MAX_FILE_BYTES = 2 << 30
_MOST_GROWTH = 10
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252")
# What other alphabets and damaged UTF-8 turn into as Windows-1252, and no text in that code page holds.
_GARBLED = re.compile("[À-ÿ]{4}|[ÂÃ][¡-¿]|â€")


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def most_unpacked(path: Path) -> int:
    """A large file may hold more than `MAX_FILE_BYTES`, as its images never lie in memory together."""
    return max(MAX_FILE_BYTES, _MOST_GROWTH * path.stat().st_size)


def check_unpacked(path: Path, size: int) -> None:
    if size > most_unpacked(path):
        raise LayerkeepError(
            f"{path} holds more than {most_unpacked(path) >> 30} GiB when unpacked. Split it into shards."
        )


def lines_of(path: Path, longest: int = MAX_LINE) -> Iterator[str]:
    """Each ends in "\\n", whatever the file has."""
    with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise LayerkeepError(f"{path} holds more than {MAX_FILE_BYTES >> 30} GiB. Split it into shards.")
    lines = io.TextIOWrapper(io.BytesIO(content), _encoding_of(content, path))
    for number, line in enumerate(lines, start=1):
        if len(line) > longest:
            raise LayerkeepError(
                f"{path}, line {number} is longer than {longest:,} characters. Shorten or remove it."
            )
        yield line


def _encoding_of(content: bytes, path: Path) -> str:
    # Given more code pages, chardet misreads files with few accents. It names none for coloured logs.
    detected = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)
    encoding, remedy = detected["encoding"] or "utf-8", "Mend it, or save it in UTF-8."
    with explaining((UnicodeError,), f"{path} is not text in UTF-8, UTF-16 or Windows-1252", remedy):
        text = content.decode(encoding)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LayerkeepError(f"{path}, line {line} holds a null byte, so it is damaged or not text. {remedy}")
    if encoding == "Windows-1252" and (found := _GARBLED.search(text) or re.search("[^\0-\x7f]", text)):
        line, shown = text.count("\n", 0, found.start()) + 1, text[found.start() :][:20].partition("\n")[0]
        reading = f"{path} is not valid UTF-8. Read as Windows-1252, its line {line} holds {shown!r}."
        if found.re is _GARBLED:
            raise LayerkeepError(f"{reading} {remedy}")
        warn(f"{reading} If that is wrong, save it in UTF-8.")
    return encoding


def plain_text(text: str, place: str) -> str:
    """The same for a text that was saved on any system."""
    if len(text) > MAX_FIELD:
        raise LayerkeepError(f"The text at {place} has more than {MAX_FIELD:,} characters. Shorten it.")
    # JSON can spell half an emoji, which no tokenizer takes.
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\r", "\n")
    if not (text := unicodedata.normalize("NFC", text).strip()):
        raise LayerkeepError(f"There is no input at {place}. Fill it in, or remove the sample.")
    return text
