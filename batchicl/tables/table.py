"""A table of any format: checked once from end to end, and then streamed as often as needed."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa


class Row(NamedTuple):
    number: int
    """As an editor or a spreadsheet shows it, from 1."""
    cells: list[Any]


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    """As written, so they may be empty or repeat."""
    rows: Callable[[], Iterator[Row]]
    count: int
    digest: str
    types: "list[pa.DataType] | None" = None
    """Of the columns, where the format has them."""

    @classmethod
    def scan(
        cls,
        name: str,
        header: Sequence[str],
        rows: Callable[[], Iterator[Row]],
        types: "list[pa.DataType] | None" = None,
    ) -> "Table":
        """Rows may be ragged. A column with neither a name nor any content is only a spreadsheet's margin."""
        used, count, digest = {at for at, title in enumerate(header) if title.strip()}, 0, hashlib.sha256()
        for row in rows():
            used.update(at for at, cell in enumerate(row.cells) if at not in used and not is_blank(cell))
            digest.update(ascii(row.cells).encode())
            count += 1
        kept = sorted(used)

        def regular() -> Iterator[Row]:
            for number, cells in rows():
                yield Row(number, [cells[at] if at < len(cells) else None for at in kept])

        columns = [header[at] if at < len(header) else "" for at in kept]
        digest.update(ascii(columns).encode())
        return cls(name, columns, regular, count, digest.hexdigest(), types and [types[at] for at in kept])


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell  # which is so for NaN


def plain(name: Any) -> str:
    """Without the differences that people do not mean: letter case and spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()
