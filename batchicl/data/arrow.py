"""Parquet files and Hugging Face data sets, with `ClassLabel` numbers as their names."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchicl.data.table import Row, Table, failing_as
from batchicl.utils.extras import require

# Rows become Python values in batches of this size, which bounds the memory. It is a rough choice, not tuned.
BATCH_ROWS = 1024
# A file is read through a buffer, so that one huge row group is not read at once. Its size is a rough choice.
_BUFFER_BYTES = 2**20
# `save_to_disk` leaves one of these files in a data set's folder.
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")


def read_parquet(path: Path) -> Table:
    """Read a Parquet file. If `datasets` wrote it, its `ClassLabel` columns get their classes' names."""

    def batches() -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    with failing_as(f"{path} is not a Parquet file, or is damaged or cut short. Export it again."):
        schema = pq.read_schema(path)
        _ = schema.names  # the names are decoded on demand, and damage to them must show here
        labels = _stored_class_names(schema)
    return _table(str(path), schema, labels, batches)


def _stored_class_names(schema: pa.Schema) -> dict[str, Any]:
    """Return the names of each column's classes, from the metadata that `datasets` stores in a Parquet file."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for title, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict):
            item = feature.get("feature") or feature  # a list of labels has the names in its item
            names[title] = item.get("names", ())
    return names


def load_splits(name: str, subset: str | None = None, split: str | None = None) -> dict[str, Any]:
    """Load a data set's splits by name: all of them, or only `split`, which may be a slice such as train[:100]."""
    require("datasets")
    import datasets

    with failing_as(f"{name} is neither a file nor a data set that can be loaded."):
        if any(Path(name, file).exists() for file in _SAVED_DATASET_FILES):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, subset, split=split)
    return dict(loaded) if isinstance(loaded, dict) else {split or "train": loaded}


def read_dataset(name: str, dataset: Any) -> Table:
    """Read one split of a Hugging Face data set, with the classes' names in its `ClassLabel` columns."""
    labels = {}
    for title, feature in dataset.features.items():
        item = getattr(feature, "feature", feature)  # a list of labels has the names in its item
        labels[title] = getattr(item, "names", ())
    return _table(name, dataset.features.arrow_schema, labels, lambda: dataset.with_format("arrow").iter(BATCH_ROWS))


def _table(name: str, schema: pa.Schema, labels: dict[str, Any], batches: Callable[[], Iterable[Any]]) -> Table:
    """Build a table from Arrow batches. `labels` has the names of the classes of each `ClassLabel` column."""
    class_names = [dict(enumerate(labels.get(title, ()))) for title in schema.names]

    def checked_batches() -> Iterator[Any]:
        with failing_as(f"{name} is damaged. Export it again."):
            yield from batches()

    def cells_of(title: str, column: Any, names: dict[int, str]) -> Iterable[Any]:
        with failing_as(f"In {name}, the column {title!r} has a damaged value, or a date out of range."):
            cells = column.to_pylist()
        return map(partial(_name_classes, names), cells) if names else cells

    def rows() -> Iterator[Row]:
        number = 0
        for batch in checked_batches():
            columns = list(map(cells_of, schema.names, batch.columns, class_names))
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(number, list(cells))

    types = list(map(_type_after_naming, class_names, schema.types))
    return Table.scan(name, "row", schema.names, rows, types)


def _name_classes(names: dict[int, str], cell: Any) -> Any:
    """Replace class numbers by their names. A withheld label is -1, which has no name and so becomes None."""
    return list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell)


def _type_after_naming(names: dict[int, str], stored: pa.DataType) -> pa.DataType:
    if not names:
        return stored
    return pa.list_(pa.string()) if pa.types.is_nested(stored) else pa.string()
