"""Classes that form a tree, such as teams and their reasons. Each class is a path, written as "cards > lost"."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from batchicl.task.inputs import as_text, format_list, is_missing, type_name
from batchicl.task.spelling import flag_of, label_key, shorten, tidy, usual_spellings

SEPARATOR = " > "
# Columns form a tree if this share of the lower names stand under one upper name each. The rest leaves room for names
# such as "other". It is a rough choice, not tuned.
_TREE_SHARE = 2 / 3
# Columns hold labels from one list if this share of the lower names are upper names too. It is a rough choice as well.
_SHARED_SHARE = 0.5

Names = Sequence[str]
"""A row has a name in each column, and an empty string where its cell is blank."""
Shape = Literal["tree", "labels", "unclear"]
"""Columns are the levels of a tree, or hold several labels for each row, or could be either."""


def name_in(cell: Any) -> str:
    """Return a cell as a name. pandas turns the numbers of a column with blanks into floats, which is undone."""
    if is_missing(cell):
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return tidy(as_text(cell))


def are_flags(rows: Sequence[Names]) -> bool:
    """Tell whether most of the filled cells are flags, such as 0 and 1."""
    flags = [flag_of(name) for row in rows for name in row if name]
    return 2 * flags.count(None) < len(flags)


def judge_columns(rows: Sequence[Names], width: int) -> tuple[Shape, list[int]]:
    """Return the shape of these columns, and their order from the top level down if they are taken as a tree."""
    distinct = {tuple(map(label_key, row)) for row in rows}
    as_given = list(range(width))
    fewest_names_first = sorted(as_given, key=lambda column: len({row[column] for row in distinct} - {""}))
    verdicts = []
    for order in (as_given, fewest_names_first):
        links = ({(row[upper], row[lower]) for row in distinct} for upper, lower in pairwise(order))
        shapes = set(map(_shape_of_links, links))
        if shapes == {"tree"}:
            return "tree", order
        verdicts.append(shapes)
    return ("labels" if "labels" in verdicts[-1] else "unclear"), as_given


def _shape_of_links(links: set[tuple[str, str]]) -> Shape:
    """Judge two columns by the distinct pairs of an upper and a lower name in their rows."""
    parents = defaultdict(set)
    for upper, lower in links:
        if upper and lower:
            parents[lower].add(upper)
    upper_names = {upper for upper, _ in links}
    # A team that has only one reason may repeat its own name as that reason.
    shared = [name for name in parents if name in upper_names and name not in parents[name]]
    sole_parents = [parent for above in parents.values() if len(above) == 1 for parent in above]
    if not sole_parents or len(shared) >= _SHARED_SHARE * len(parents):
        return "labels"
    has_branches = len(links) > len(upper_names)
    return "tree" if has_branches and len(sole_parents) >= _TREE_SHARE * len(parents) else "unclear"


def paths_of(rows: Sequence[Names], levels: Sequence[str], place_of: Callable[[int], str]) -> list[str | None]:
    """Join each row's names into a path. A blank row gets None. `place_of` names a row by its index, for errors."""
    spellings = []
    for depth, level in enumerate(levels):
        spellings.append(usual_spellings((row[depth] for row in rows if row[depth]), f"the column {level!r}"))

    paths = []
    for index, row in enumerate(rows):
        for depth, (upper, lower) in enumerate(pairwise(row)):
            if lower and not upper:
                raise ValueError(
                    f"{place_of(index)} has {shorten(lower)!r} under {levels[depth + 1]!r}, but nothing under "
                    f"{levels[depth]!r}. Fill that in."
                )
            if SEPARATOR in f"{upper} ":
                raise ValueError(
                    f"{place_of(index)} has {shorten(upper)!r} under {levels[depth]!r}, but {SEPARATOR!r} separates "
                    "the levels of a class. Write that name in another way."
                )
        names = [spelling[name] for spelling, name in zip(spellings, row, strict=True) if name]
        paths.append(SEPARATOR.join(names) or None)
    return paths


def from_levels(
    labels: Any, is_stated: bool, known: Sequence[str] | None = None
) -> tuple[list[str | None], list[str]] | None:
    """Return each row's path and the levels' names, or None if `labels` is no DataFrame whose columns are levels.

    With `is_stated`, the task has one label for each text, so the columns can be nothing else. The `known` levels of a
    model are found by their titles.
    """
    if not hasattr(labels, "iloc") or labels.ndim != 2 or labels.shape[1] < 2:
        return None
    titles = [str(title).strip() for title in labels.columns]
    cells = labels.to_numpy(object).tolist()
    if not all(is_missing(cell) or type_name(cell) for row in cells for cell in row):
        return None
    rows = [list(map(name_in, row)) for row in cells]

    if known and set(known) <= set(titles):
        order = list(map(titles.index, known))
    elif are_flags(rows):
        return None
    else:
        shape, order = judge_columns(rows, len(titles))
        if shape != "tree" and not is_stated:
            raise ValueError(
                f"The columns {format_list(list(map(repr, titles)))} of labels are neither clearly the levels of a "
                "tree, nor columns of 1 or 0. If they are levels, put the top one first and pass "
                "kind='classification'. If the cells are themselves labels, pass a set of them for each text."
            )
    levels = [titles[column] for column in order]
    in_order = [[row[column] for column in order] for row in rows]
    return paths_of(in_order, levels, "Row {} of labels".format), levels


def split_path(label: Any, depth: int) -> list[str]:
    """Return the names on a class's path, in a tree of this `depth`. Only the last may contain the separator."""
    return as_text(label).split(SEPARATOR, depth - 1)


def classes_under(branch: Any, classes: Sequence[Any]) -> list[str]:
    """Return the classes whose paths go on from this one."""
    return [label for label in classes if isinstance(label, str) and label.startswith(f"{branch}{SEPARATOR}")]


def warn_of_short_paths(classes: Sequence[Any], levels: Sequence[str] | None) -> None:
    """Warn of examples that stop at a branch which other examples divide further."""
    short = [repr(label) for label in classes if levels and classes_under(label, classes)]
    if levels and short:
        warnings.warn(
            f"Some examples of {format_list(short)} have no {levels[-1]!r}, while others do. They form a class of "
            "their own, whose answers have none either. If it was only left out, fill it in.",
            stacklevel=3,
        )
