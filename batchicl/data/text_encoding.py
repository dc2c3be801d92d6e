"""Finding the encoding of a text file."""

import codecs
import warnings
from pathlib import Path

import chardet

from batchicl.task.inputs import format_list

# A message names this many lines, so that it stays short. It is a rough choice, not tuned.
_LISTED_LINES = 5


def find_codec(path: Path, given: str | None) -> str:
    """Return the name of the codec that reads a file, for the `given` encoding or else for the detected one."""
    try:
        name = codecs.lookup(given or _detect_encoding(path)).name
    except LookupError as error:
        raise ValueError(f"Cannot read {path} as {given} text, which is no known encoding.") from error
    return "utf-8-sig" if name == "utf-8" else name  # Excel's UTF-8 has a byte-order mark


def _detect_encoding(path: Path) -> str:
    content = path.read_bytes().replace(b"\x1b[", b" [")  # a log's colour codes would pass for binary data
    era = chardet.EncodingEra.MODERN_WEB
    size = max(1, len(content))
    encoding = chardet.detect(content, encoding_era=era, max_bytes=size, compat_names=False)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not a text file. If it is a workbook or Parquet, give it that ending.")
    if not encoding.startswith(("utf", "ascii")):
        _refuse_mixed_encodings(path, content)
        warnings.warn(f"Reading {path} as {encoding}. If its letters come out wrong, save it as UTF-8.", stacklevel=2)
    return encoding


def _refuse_mixed_encodings(path: Path, content: bytes) -> None:
    """Refuse a file that is mostly UTF-8 but has lines that are not, since no one encoding reads it rightly."""
    not_ascii = {number: line for number, line in enumerate(content.splitlines(), 1) if not line.isascii()}
    not_utf8 = [number for number, line in not_ascii.items() if line.decode(errors="ignore").encode() != line]
    if not_utf8 and 2 * len(not_utf8) <= len(not_ascii):
        lines = format_list(not_utf8, _LISTED_LINES)
        raise ValueError(f"{path} is UTF-8, but for a byte in line {lines}. Type its accented letters again.")
