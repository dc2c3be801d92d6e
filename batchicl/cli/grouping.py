"""The flags that say which groups of rows a summary compares."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchicl.data.groups import Groups
    from batchicl.data.table import Table


def add_group_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--by", metavar="COLUMN", help="to compare its groups, or its weeks or months")
    parser.add_argument("--period", choices=["week", "month"], help="(default: by the span of the dates)")
    parser.add_argument("--date-order", choices=["dmy", "mdy"], help="where 01/02/2026 could be either")


def read_groups(table: "Table", flags: Namespace) -> "Groups":
    from batchicl.data.columns import named_column
    from batchicl.data.groups import find_groups, number_groups
    from batchicl.data.nested import with_nested_fields

    if not flags.by:
        if flags.period:
            raise ValueError("--period needs a column of dates, as --by.")
        # Several files are joined behind a column that names them.
        return number_groups([row.cells[0] for row in table.rows()] if flags.input[1:] else [None] * table.count)
    table = with_nested_fields(table, [flags.by])
    at = named_column(table, flags.by, "--by")
    cells = [row.cells[at] for row in table.rows()]
    return find_groups(cells, f"the column {table.columns[at]!r}", flags.period, flags.date_order)
