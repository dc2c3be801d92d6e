"""Reads a user's table in any supported format."""

import codecs
import os
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

import chardet

from batchicl.data import exports, spans
from batchicl.data.delimited import read_delimited, starts_with_header
from batchicl.data.documents import DOCUMENT_SUFFIXES, find_documents, read_documents
from batchicl.data.extra_headers import set_aside_headers
from batchicl.data.nested import with_nested_fields
from batchicl.data.records import read_json
from batchicl.data.table import Table
from batchicl.task.inputs import format_list

_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".pdf", ".zip", ".gz", ".bz2", ".xz", ".zst")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON, *_PARQUET, *_EXCEL, *_UNREAD)


def read_table(
    source: str | os.PathLike[str],
    wanted: Collection[str] = (),
    encoding: str | None = None,
    splits: Sequence[str] = ("train",),
) -> Table:
    """Read a file, `FILE.xlsx@SHEET` or a data set `NAME[:SUBSET][@SPLIT]`, by default the first of `splits` in it.

    `wanted` are names that its header is likely to hold. One that is the path of a nested field becomes a column.
    """
    table = set_aside_headers(_read(source, wanted, encoding, splits))
    return with_nested_fields(exports.with_plain_rows(table), wanted)


def read_labelled(source: str | os.PathLike[str], wanted: Collection[str] = (), encoding: str | None = None) -> Table:
    """`read_table`, for a file whose labels are wanted."""
    return exports.with_plain_labels(read_table(source, wanted, encoding))


def _read(
    source: str | os.PathLike[str], wanted: Collection[str], encoding: str | None, splits: Sequence[str]
) -> Table:
    name, part = split_source(os.fspath(source))
    path = Path(name)
    suffix = Path(name).suffix.lower()
    if name and path.is_dir() and not part and (documents := find_documents(path)):
        return read_documents(path, documents, lambda each: _codec(each, encoding))
    if not path.is_file():
        return _read_dataset(name, part, splits)
    if suffix in _EXCEL:
        from batchicl.data.sheets import read_sheet

        return read_sheet(path, part, wanted)
    if part:
        raise ValueError(f"{path} has no sheets or splits. Leave out @{part}.")
    if suffix in _PARQUET:
        from batchicl.data.arrow import read_parquet

        return read_parquet(path)
    if suffix in _UNREAD:
        raise ValueError(f"Cannot read {path}. Unpack it, or save it as CSV, xlsx, JSON Lines or Parquet.")
    codec = _codec(path, encoding)
    try:
        if suffix in _JSON:
            return read_json(path, codec)
        if spans.is_conll(path, codec):
            return spans.read_conll(path, codec)
        if exports.is_fasttext(path, codec):
            return exports.read_fasttext(path, codec)
        if suffix in DOCUMENT_SUFFIXES and not starts_with_header(path, codec, wanted):
            advice = "If each line is a text, start the file with the line: text"
            warnings.warn(f"Reading {path} as one document. {advice}", stacklevel=2)
            return read_documents(path, [path], lambda _: codec)
        return read_delimited(path, codec, wanted)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read {path} as {encoding or codec} text. Save it as UTF-8, or pass --encoding."
        ) from error


def split_source(source: str) -> tuple[str, str | None]:
    """Split a source into its name and the sheet or split after its @."""
    name, _, part = source.rpartition("@")
    return (name, part) if name and "/" not in part and not os.path.exists(source) else (source, None)


def check_dataset_name(name: str, subset: str | None = None) -> None:
    """Refuse a name that looks like a file's, so that a mistyped path is not looked up on the Hub."""
    if os.path.isdir(name):
        return
    whole = f"{name}:{subset}" if subset else name
    is_name = re.fullmatch(r"\w[\w.-]+(/[\w.-]+)?(:[^\\/][^\\]*)?", whole)
    if not is_name or any(part.lower().endswith(_FILE_SUFFIXES) for part in (name, whole)):
        raise ValueError(f"There is no file or folder {whole}.")


def _read_dataset(source: str, split: str | None, splits: Sequence[str]) -> Table:
    name, _, subset = (source, "", "") if os.path.exists(source) else source.partition(":")
    check_dataset_name(name, subset)
    from batchicl.data.arrow import load_splits, read_dataset

    loaded = load_splits(name, subset or None, split)
    for choice in [split] if split else splits:
        if choice in loaded:
            return read_dataset(f"{source}@{choice}", loaded[choice])
    raise ValueError(
        f"{source} has the splits {list(loaded)}. Choose one, as in {source}@{next(iter(loaded), 'SPLIT')}."
    )


def _codec(path: Path, given: str | None) -> str:
    try:
        name = codecs.lookup(given or _detect_encoding(path)).name
    except LookupError as error:
        raise ValueError(f"Cannot read {path} as {given} text, which is no known encoding.") from error
    return "utf-8-sig" if name == "utf-8" else name  # Excel's UTF-8 has a BOM


def _detect_encoding(path: Path) -> str:
    content = path.read_bytes().replace(b"\x1b[", b" [")  # a log's colour codes would pass for binary data
    era = chardet.EncodingEra.MODERN_WEB
    size = max(1, len(content))
    found = chardet.detect(content, encoding_era=era, max_bytes=size, compat_names=False)
    if (encoding := found["encoding"]) is None:
        raise ValueError(f"{path} is not a text file. If it is a workbook or Parquet, give it that ending.")
    if not encoding.startswith(("utf", "ascii")):
        _refuse_mixed_encodings(path, content)
        warnings.warn(f"Reading {path} as {encoding}. If its letters come out wrong, save it as UTF-8.", stacklevel=2)
    return encoding


def _refuse_mixed_encodings(path: Path, content: bytes) -> None:
    """No one encoding reads such a file rightly."""
    lines = {number: line for number, line in enumerate(content.splitlines(), 1) if not line.isascii()}
    strays = [number for number, line in lines.items() if line.decode(errors="ignore").encode() != line]
    if strays and 2 * len(strays) <= len(lines):
        raise ValueError(
            f"{path} is UTF-8, but for a byte in line {format_list(strays, 5)}. Type its accented letters again."
        )
