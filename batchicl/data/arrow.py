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

BATCH_ROWS = 1024


def read_parquet(path: Path) -> Table:
    def batches() -> Iterator[pa.RecordBatch]:
        # Buffered, so that a file with one huge row group is not read at once.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    with failing_as(f"{path} is not a Parquet file, or is damaged or cut short. Export it again."):
        schema = pq.read_schema(path)
        _ = schema.names  # which are decoded on demand
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        labels = {
            title: (each.get("feature") or each).get("names", ())
            for title, each in features.items()
            if isinstance(each, dict)
        }
    return _table(str(path), schema, labels, batches)


def load_splits(name: str, subset: str | None = None, split: str | None = None) -> dict[str, Any]:
    """All splits, or only `split`, which may be a slice such as train[:100]."""
    require("datasets")
    import datasets

    with failing_as(f"{name} is neither a file nor a data set that can be loaded."):
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, subset, split=split)
    return dict(loaded) if isinstance(loaded, dict) else {split or "train": loaded}


def read_dataset(name: str, dataset: Any) -> Table:
    labels = {
        title: getattr(getattr(feature, "feature", feature), "names", ()) for title, feature in dataset.features.items()
    }
    return _table(name, dataset.features.arrow_schema, labels, lambda: dataset.with_format("arrow").iter(BATCH_ROWS))


def _table(name: str, schema: pa.Schema, labels: dict[str, Any], batches: Callable[[], Iterable[Any]]) -> Table:
    """`labels` has the names of the classes of each `ClassLabel` column."""
    class_names = [dict(enumerate(labels.get(title, ()))) for title in schema.names]

    def checked_batches() -> Iterator[Any]:
        with failing_as(f"{name} is damaged. Export it again."):
            yield from batches()

    def cells_of(title: str, column: Any) -> list[Any]:
        with failing_as(f"In {name}, the column {title!r} has a damaged value, or a date out of range."):
            return column.to_pylist()

    def rows() -> Iterator[Row]:
        number = 0
        for batch in checked_batches():
            columns = list(map(cells_of, schema.names, batch.columns))
            # A withheld label is -1, which has no name.
            named = (
                map(partial(_name_classes, names), cells) if names else cells
                for names, cells in zip(class_names, columns, strict=True)
            )
            for cells in zip(*named, strict=True):
                number += 1
                yield Row(number, list(cells))

    types = [
        (pa.list_(pa.string()) if pa.types.is_nested(kind) else pa.string()) if names else kind
        for names, kind in zip(class_names, schema.types, strict=True)
    ]
    return Table.scan(name, "row", schema.names, rows, types)


def _name_classes(names: dict[int, str], cell: Any) -> Any:
    return list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell)
