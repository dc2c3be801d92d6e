"""Several labels for each row: as lists, as cells to split, or as a column of 0s and 1s for each label."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from batchicl.data.table import PARSE_ERRORS, Row, Table, is_blank
from batchicl.data.writing import batched
from batchicl.task.inputs import type_name
from batchicl.task.spelling import flag_of, label_key, shorten

# A longer cell is not parsed as a list, which bounds the work. It is a rough choice, far above any row's labels.
_LONGEST_LIST = 20_000

_SEPARATORS = r"[;|\r\n]|(?<=\S)#(?=\w)"
# These may separate labels, but also stand within the names of classes. In a labels file, a slash always does that.
_WEAK_SEPARATORS = r",|/"
_BRACKETS = re.compile(r"(?s)\[(.*)\]|\{(.*)\}")
# This matches a vector of 0s and 1s, such as "[0, 1]" or "0 1 0".
_VECTOR = re.compile(r"[\[(]\s*[01](\.0?)?([,;\s]+[01](\.0?)?)+\s*[\])]|[01]([,;\s]+[01]){2,}")
# This matches the space between two strings or two numbers in a list that NumPy has printed.
_NUMPY_GAP = re.compile(r"""(?<=[^\s,\[]['"])\s+(?=['"])|(?<=\d)\s+(?=\d+[\d\s]*\]$)""")

LabelSet = set[Any] | None
"""A row has a set of labels, or None if it has not been labelled."""
_Parts = dict[str, list[str] | None]
"""Each distinct cell has the labels that it splits into, or None if that is in doubt."""


def label_sets(table: Table, columns: Sequence[int], separator: str | None) -> list[LabelSet] | None:
    """Return the set of labels of each row in the table, or None if the rows have single labels."""
    rows = [row for row in table.rows() if not all(is_blank(row.cells[at]) for at in columns)]
    cells = [row.cells[at] for row in rows for at in columns]
    flags = [flag_of(cell) for cell in cells if not is_blank(cell)]
    titles = {table.columns[at].strip() for at in columns}
    are_flag_columns = len(titles) == len(columns) > 1 and 2 * flags.count(None) < len(flags)
    vectors = _read_vectors(cells) if len(columns) == 1 else None
    if are_flag_columns:
        sets = [_read_flags(table, row, columns) for row in rows]
        can_say_none = False in flags
    elif vectors:
        sets = vectors
        can_say_none = True
    else:
        are_tags = table.kind == "multi_label" or any(label_key(title) == "tags" for title in titles)
        row_of_cell = [row for row in rows for _ in columns]
        lists = _read_lists(table, row_of_cell, cells, separator, are_tags)
        if lists is None and len(columns) == 1 and table.kind != "multi_label":
            return None
        lists_by_row = batched(lists or ([cell] for cell in cells), len(columns))
        sets = [_checked_set(table, row, list(chain(*own))) for row, own in zip(rows, lists_by_row, strict=True)]
        can_say_none = set() in sets

    # Where a blank is the only way to say that a text has no labels, it means that, unless most of the file is blank.
    blank_is_unlabelled = can_say_none or bool(table.label_titles) or 2 * len(rows) < table.count
    given = {row.number: labels for row, labels in zip(rows, sets, strict=True)}
    return [given.get(row.number, None if blank_is_unlabelled else set()) for row in table.rows()]


def _read_vectors(cells: list[Any]) -> list[set[Any]] | None:
    """Return the positions of the 1s in cells such as [0, 1, 0], or None unless all are vectors of one length."""
    texts = [str(cell).strip() for cell in cells]
    if len(set(texts)) < 2 or not all(map(_VECTOR.fullmatch, texts)):
        return None
    vectors = [re.findall(r"(?<!\.)[01]", text) for text in texts]
    if len(set(map(len, vectors))) != 1:
        return None
    return [{at for at, bit in enumerate(bits) if bit == "1"} for bits in vectors]


def _read_lists(
    table: Table, rows: list[Row], cells: list[Any], separator: str | None, are_tags: bool
) -> list[list[Any]] | None:
    """Return each cell's labels, or None if no cell is a list of them.

    `rows` has the row of each cell. With `are_tags`, a row is expected to have several labels.
    """
    lists = list(map(_as_list, cells))
    written = [items for items in lists if items is not None]
    # A class may be named for a range, such as "[0, 10]". So text that parses as a pair of numbers proves nothing.
    may_be_ranges = all(len(items) == 2 and not isinstance(items[0], str) for items in written)
    if not may_be_ranges or list in map(type, cells):
        return [_split(cell, separator) if items is None else items for cell, items in zip(cells, lists, strict=True)]
    if written and not separator:
        return None

    texts = {cell.strip() for cell in cells if isinstance(cell, str) and not is_blank(cell)}
    parts = _split_at_separators(texts, separator, "," if table.kind else _WEAK_SEPARATORS)
    if not separator and _are_all_whole(parts):
        parts |= _split_at_spaces(texts, {label_key(cell) for cell in cells}, are_tags)
    _refuse_doubtful(table, rows, cells, parts)
    if separator == "none" or (not separator and _are_all_whole(parts)):
        return None
    return [(parts.get(cell.strip()) or []) if isinstance(cell, str) else [cell] for cell in cells]


def _are_all_whole(parts: _Parts) -> bool:
    return all(labels == [text] for text, labels in parts.items())


def _refuse_doubtful(table: Table, rows: list[Row], cells: list[Any], parts: _Parts) -> None:
    """Refuse the first cell that may be one label or several."""
    doubtful = {text for text, labels in parts.items() if labels is None}
    if not doubtful:
        return
    for row, cell in zip(rows, cells, strict=True):
        if str(cell).strip() in doubtful:
            raise ValueError(
                f"{table.place(row.number)} has the label {shorten(cell)!r}, which may be several. Name what "
                "separates them with --label-separator, as in ';' or ' ', or if it is one class, pass "
                "--label-separator none."
            )


def _split_at_separators(texts: set[str], separator: str | None, weak: str) -> _Parts:
    """Split cells at the user's separator, at the commas within brackets, or else where the file bears it out."""
    matches = {text: _BRACKETS.fullmatch(text) for text in texts}
    in_brackets = {text: match[1] or match[2] or "" for text, match in matches.items() if match}
    if separator:
        return {text: _split(in_brackets.get(text, text), separator) for text in texts}
    has_bracketed_list = any(not inner or re.search(r"[^\d\s], ?\D", inner) for inner in in_brackets.values())
    if len(in_brackets) == len(texts) and has_bracketed_list:
        return {text: [part.strip('"') for part in _split(inner, ",")] for text, inner in in_brackets.items()}
    return _split_by_evidence(texts, in_brackets, weak)


def _split_by_evidence(texts: set[str], in_brackets: dict[str, str], weak: str) -> _Parts:
    """Split a cell if its parts are labels elsewhere in the file. `weak` matches the separators that prove less."""

    def pieces(text: str, pattern: str) -> list[str]:
        content = in_brackets.get(text, text) if "," in text else text
        return [part.strip() for part in re.split(pattern, content) if part.strip()]

    fine = {text: pieces(text, f"{_SEPARATORS}|{weak}") for text in texts}
    coarse = {text: pieces(text, _SEPARATORS) for text in texts}
    whole_cells = set(map(label_key, texts))
    combinations = {frozenset(map(label_key, parts)) for parts in coarse.values()}
    combinations_with = Counter(key for combination in combinations for key in combination)

    def labels_of(text: str) -> list[str] | None:
        has_separator = len(coarse[text]) > 1
        own_count = 1 if has_separator else 0  # the cell's own combination is no evidence for its parts
        for parts in (fine[text], coarse[text]):
            keys = map(label_key, parts)
            if len(parts) > 1 and all(key in whole_cells or combinations_with[key] > own_count for key in keys):
                return parts
        looks_like_set = text[0] == "{" and "," in text
        has_known_part = len(fine[text]) > 1 and not whole_cells.isdisjoint(map(label_key, fine[text]))
        return None if has_separator or looks_like_set or has_known_part else [text]

    return {text: labels_of(text) for text in texts}


def _split_at_spaces(texts: set[str], known: set[str], are_tags: bool) -> _Parts:
    """Split cells whose words are `known` labels, as in a help desk's tags. Cells that stay whole are left out.

    Spaces mostly stand within names, so one such cell, like "science fiction", does not show what the file means.
    """
    words = {text: list(map(label_key, text.split())) for text in texts if len(set(text.split())) > 1}
    combined = {text for text in words if known.issuperset(words[text])}
    if combined == set(words) and (are_tags or len(combined) > 1):
        return {text: text.split() for text in combined}

    if are_tags:  # a tag need never stand alone, but it does recur
        uses = Counter(word for text in texts for word in set(map(label_key, text.split())))
        doubtful = {text for text in words if any(uses[word] > 1 for word in words[text])}
    else:
        names = {text for text in words if known.isdisjoint(words[text])}
        doubtful = combined if len(combined) >= len(names) else set()
    return dict.fromkeys(doubtful)


def _split(cell: Any, separator: str | None) -> list[Any]:
    """Split a cell at a separator, in which the user may have typed a line end or a tab as an escape."""
    if not isinstance(cell, str) or separator is None or separator == "none":
        return [cell]
    unescaped = separator.replace("\\n", "\n").replace("\\t", "\t")
    return [part.strip() for part in cell.split(unescaped)]


def _checked_set(table: Table, row: Row, items: list[Any]) -> set[Any]:
    """Return a row's labels without blanks, and refuse any item that is no label."""
    labels = [label.strip() if isinstance(label, str) else label for label in items if not is_blank(label)]
    for label in labels:
        if type_name(label) is None or _is_broken_list(label):
            raise ValueError(
                f'{table.place(row.number)} has {shorten(str(label))!r} for its labels. Write a list like ["a", "b"].'
            )
    return set(labels)


def _read_flags(table: Table, row: Row, columns: Sequence[int]) -> set[Any]:
    """Return the titles of the columns in which a row has a 1."""
    labels = set()
    for at in columns:
        flag = flag_of(row.cells[at])
        if flag is None:
            cell = shorten(str(row.cells[at]))
            title = shorten(table.columns[at])
            raise ValueError(f"{table.place(row.number)} has {cell!r} for the label {title!r}. Write 1 or 0.")
        if flag:
            labels.add(table.columns[at].strip())
    return labels


def _as_list(cell: Any) -> list[Any] | None:
    """Return a list cell, or parse one as JSON, Python or NumPy writes it. Any other cell gives None."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or len(cell) >= _LONGEST_LIST:
        return None
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        for parse in (json.loads, _parse_literal):
            with suppress(*PARSE_ERRORS):
                parsed = parse(text)
                return parsed if isinstance(parsed, list) else None
    return None


def _parse_literal(text: str) -> Any:
    # NumPy leaves out the commas, and Python would then join the strings.
    return ast.literal_eval(_NUMPY_GAP.sub(",", text))


def _is_broken_list(label: Any) -> bool:
    """Tell whether a label starts as a list does, although it could not be parsed as one."""
    return isinstance(label, str) and re.match(r"""\[ ?['"“‘]|\[.*,""", label) is not None  # noqa: RUF001
