"""Label columns that are the levels of a tree, such as a team and a reason."""

import re
import warnings
from collections.abc import Sequence

from batchicl.data import columns
from batchicl.data.table import Table, is_blank
from batchicl.task.inputs import format_list
from batchicl.task.levels import SEPARATOR, are_flags, judge_columns, name_in, paths_of

# This matches the title of a numbered column, without its number, if the number counts levels and not labels.
_LEVEL_STEM = re.compile(r"l|(.* )?(level|lvl|tier)")
# This is found in a cell that may itself hold several labels.
_SEVERAL_IN_CELL = re.compile(r"^[\[{]|[;|\n]")


def stated_levels(table: Table, named: str | Sequence[str] | None, known: Sequence[str] | None) -> list[str] | None:
    """Return the titles of the level columns, if the user has `named` them as a path or a model has them as `known`."""
    names = [named] if isinstance(named, str) else list(named or ())
    if len(names) == 1 and not columns.has_columns(table, names):
        path = columns.split_titles(names[0])
        return path if len(path) > 1 else None
    if not known or not columns.has_columns(table, known):
        return None
    own = set(map(columns.title_key, known))
    if names:
        return list(known) if set(map(columns.title_key, names)) == own else None
    has_column_of_paths = columns.has_columns(table, ["label"]) and "label" not in own
    return None if has_column_of_paths else list(known)


def find_levels(table: Table, label_at: Sequence[int], kind: str | None, separator: str | None) -> list[int] | None:
    """Return the label columns from the top level down, or None if they are not levels. Ask if that is unclear."""
    if len(label_at) < 2 or kind == "multi_label" or separator not in (None, "none"):
        return None
    rows = _read_names(table, label_at)
    has_lists = not separator and any(_SEVERAL_IN_CELL.search(name) for row in rows for name in row)
    if are_flags(rows) or (has_lists and kind is None):
        return None
    shape, order = judge_columns(rows, len(label_at))
    in_order = [label_at[column] for column in order]

    titles = [table.columns[at].strip() for at in in_order]
    subject = f"The columns {format_list(list(map(repr, titles)))} of {table.name}"
    as_levels = f"--label-column {SEPARATOR.join(titles)!r}"
    if _are_numbered_labels(titles):
        if shape == "tree" and len(set(titles)) > 1 and all(all(row) or not any(row) for row in rows):
            warnings.warn(f"{subject} are read as several labels. If they are levels, pass {as_levels}.", stacklevel=2)
        return None
    if shape == "unclear" and kind is None:
        raise ValueError(
            f"{subject} may be the levels of one class, or several labels. For levels, name them from the top, as "
            f"in {as_levels}. For several labels, add --label-separator ';'."
        )
    return None if shape == "labels" else in_order


def read_paths(table: Table, level_at: Sequence[int]) -> list[str | None]:
    """Return the path of each row in the table, or None if the row has not been labelled."""
    numbers = [row.number for row in table.rows()]
    titles = [table.columns[at].strip() for at in level_at]
    return paths_of(_read_names(table, level_at), titles, lambda index: table.place(numbers[index]))


def _read_names(table: Table, label_at: Sequence[int]) -> list[list[str]]:
    return [["" if is_blank(row.cells[at]) else name_in(row.cells[at]) for at in label_at] for row in table.rows()]


def _are_numbered_labels(titles: Sequence[str]) -> bool:
    """Tell whether the titles are one word that is repeated or numbered, as in label_1 and label_2."""
    stems = set(map(columns.title_stem, titles))
    return len(stems) == 1 and not _LEVEL_STEM.fullmatch(stems.pop())
