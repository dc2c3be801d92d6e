"""DataFrames and Hugging Face data sets that the caller holds, as tables."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchicl.data.table import Row, Table


def is_table(data: object) -> bool:
    """Tell whether an object is a pandas `DataFrame` or a `datasets.Dataset`."""
    return _is_instance(data, "pandas", "DataFrame") or _is_instance(data, "datasets", "Dataset")


def is_splits(data: object) -> bool:
    """Tell whether an object is a `datasets.DatasetDict`."""
    return _is_instance(data, "datasets", "DatasetDict")


def as_table(name: str, data: Any) -> Table:
    """Return a `DataFrame` or a `Dataset` as a table, whose rows count from 1."""
    if not _is_instance(data, "pandas", "DataFrame"):
        from batchicl.data.arrow import read_dataset

        return read_dataset(name, data)
    cells = data.astype(object).where(data.notna(), None)

    def rows() -> Iterator[Row]:
        for number, row in enumerate(cells.itertuples(index=False, name=None), 1):
            yield Row(number, list(map(_plain, row)))

    return Table.scan(name, "row", list(map(str, data.columns)), rows)


def _plain(cell: Any) -> Any:
    """Return a cell as a JSON file would give it."""
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    return cell


def _is_instance(data: object, package: str, class_name: str) -> bool:
    """Test an object's class without importing its package, which is imported already if there is such an object."""
    return isinstance(data, getattr(sys.modules.get(package), class_name, ()))
