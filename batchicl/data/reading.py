"""Reading a user's table in any supported format."""

import os
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from batchicl.data import exports, spans
from batchicl.data.delimited import read_delimited, starts_with_header
from batchicl.data.documents import DOCUMENT_SUFFIXES, find_documents, read_documents
from batchicl.data.extra_headers import set_aside_headers
from batchicl.data.nested import with_nested_fields
from batchicl.data.records import read_json
from batchicl.data.table import Table
from batchicl.data.text_encoding import find_codec

_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm")
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".pdf", ".zip", ".gz", ".bz2", ".xz", ".zst")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON, *_PARQUET, *_EXCEL, *_UNSUPPORTED)
# The Hub's data sets are named `[owner/]name[:subset]`.
_DATASET_NAME = re.compile(r"\w[\w.-]+(/[\w.-]+)?(:[^\\/][^\\]*)?")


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
    """Read a table as `read_table` does, and turn any labelling tool's annotations into plain label columns."""
    return exports.with_plain_labels(read_table(source, wanted, encoding))


def _read(
    source: str | os.PathLike[str], wanted: Collection[str], encoding: str | None, splits: Sequence[str]
) -> Table:
    name, part = split_source(os.fspath(source))
    path = Path(name)
    suffix = path.suffix.lower()
    if name and path.is_dir() and not part:
        documents = find_documents(path)
        if documents:
            return read_documents(path, documents, lambda document: find_codec(document, encoding))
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
    if suffix in _UNSUPPORTED:
        raise ValueError(f"Cannot read {path}. Unpack it, or save it as CSV, xlsx, JSON Lines or Parquet.")
    codec = find_codec(path, encoding)
    try:
        return _read_text_file(path, codec, wanted)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read {path} as {encoding or codec} text. Save it as UTF-8, or pass --encoding."
        ) from error


def _read_text_file(path: Path, codec: str, wanted: Collection[str]) -> Table:
    """Read a text file in the format that its ending, or else its first lines, show."""
    suffix = path.suffix.lower()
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


def split_source(source: str) -> tuple[str, str | None]:
    """Split a source into its name and the sheet or split after its @."""
    name, _, part = source.rpartition("@")
    if name and "/" not in part and not os.path.exists(source):
        return name, part
    return source, None


def check_dataset_name(name: str, subset: str | None = None) -> None:
    """Refuse a name that looks like a file's, so that a mistyped path is not looked up on the Hub."""
    if os.path.isdir(name):
        return
    whole = f"{name}:{subset}" if subset else name
    ends_as_file = any(part.lower().endswith(_FILE_SUFFIXES) for part in (name, whole))
    if ends_as_file or not _DATASET_NAME.fullmatch(whole):
        raise ValueError(f"There is no file or folder {whole}.")


def _read_dataset(source: str, split: str | None, default_splits: Sequence[str]) -> Table:
    if os.path.exists(source):
        name, subset = source, ""
    else:
        name, _, subset = source.partition(":")
    check_dataset_name(name, subset)
    from batchicl.data.arrow import load_splits, read_dataset

    loaded = load_splits(name, subset or None, split)
    choices = [split] if split else default_splits
    for choice in choices:
        if choice in loaded:
            return read_dataset(f"{source}@{choice}", loaded[choice])
    example = next(iter(loaded), "SPLIT")
    raise ValueError(f"{source} has the splits {list(loaded)}. Choose one, as in {source}@{example}.")
