"""The flags that say which groups of rows a summary compares."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.app.summaries.grouping.date_options import AS_WRITTEN, DATE_ORDERS, PERIODS

if TYPE_CHECKING:
    from batchicl.app.summaries.grouping.groups import Groups
    from batchicl.data.table import Table


def add_group_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--by", metavar="COLUMN", help="to compare its groups, or its weeks or months")
    parser.add_argument(
        "--period", choices=[*PERIODS, AS_WRITTEN], help="none keeps values as written (default: by the dates' span)"
    )
    parser.add_argument("--date-order", choices=DATE_ORDERS, help="where 01/02/26 could be read in several ways")


def read_groups(table: "Table", flags: Namespace) -> "Groups":
    """Group the rows by the column that --by names, or else by their file."""
    from batchicl.app.summaries.grouping.groups import find_groups, number_groups
    from batchicl.data.columns import named_column
    from batchicl.data.nested import with_nested_fields

    if not flags.by:
        if flags.period or flags.date_order:
            raise ValueError(f"{'--period' if flags.period else '--date-order'} needs a column of dates, as --by.")
        if len(flags.input) == 1:
            return number_groups([None] * table.count)
        return number_groups(_file_of_each_row(table, flags.input), "the input files")._replace(kind="sequence")
    table = with_nested_fields(table, [flags.by])
    at = named_column(table, flags.by, "--by")
    cells = [row.cells[at] for row in table.rows()]
    return find_groups(cells, f"the column {table.columns[at]!r}", flags.period, flags.date_order)


def _file_of_each_row(table: "Table", sources: list[str]) -> list[str]:
    """Name each row's file. If different files have the same name, all are named as they were typed."""
    names = [part.name for part in table.parts]
    if len(set(names)) < len(set(sources)):
        names = sources
    return [name for name, part in zip(names, table.parts, strict=True) for _ in range(part.count)]
