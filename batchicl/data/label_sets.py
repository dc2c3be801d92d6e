"""Several labels for each row: as lists, as cells to split, or as a column of 0s and 1s for each label."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from batchicl.data.table import Row, Table, is_blank
from batchicl.data.writing import batched
from batchicl.task.inputs import type_name
from batchicl.task.spelling import flag_of, label_key, shorten

# Far above any row's labels. It bounds the work of parsing.
_LONGEST_LIST = 20_000


_SEPARATORS = r"[;|\r\n]|(?<=\S)#(?=\w)"
# These also stand within the names of classes. In a sheet of our own, a slash always does.
_WEAK_SEPARATORS = r",|/"
_BRACKETS = re.compile(r"(?s)\[(.*)\]|\{(.*)\}")
_VECTOR = re.compile(r"[\[(]\s*[01](\.0?)?([,;\s]+[01](\.0?)?)+\s*[\])]|[01]([,;\s]+[01]){2,}")

LabelSet = set[Any] | None
"""None for a row that has not been labelled."""


def label_sets(table: Table, columns: Sequence[int], separator: str | None) -> list[LabelSet] | None:
    """Each row's labels, or None if these are single labels."""
    rows = [row for row in table.rows() if not all(is_blank(row.cells[at]) for at in columns)]
    cells = [row.cells[at] for row in rows for at in columns]
    flags = [flag_of(cell) for cell in cells if not is_blank(cell)]
    titles = {table.columns[at].strip() for at in columns}
    if len(titles) == len(columns) > 1 and 2 * flags.count(None) < len(flags):
        sets = [_read_flags(table, row, columns) for row in rows]
        can_say_none = False in flags
    elif len(columns) == 1 and (vectors := _vectors(cells)):
        sets = vectors
        can_say_none = True
    else:
        are_tags = table.kind == "multi_label" or any(label_key(title) == "tags" for title in titles)
        lists = _lists(table, [row for row in rows for _ in columns], cells, separator, are_tags)
        if lists is None and len(columns) == 1 and table.kind != "multi_label":
            return None
        parts = batched(lists or ([cell] for cell in cells), len(columns))
        sets = [_check_items(table, row, list(chain(*part))) for row, part in zip(rows, parts, strict=True)]
        can_say_none = set() in sets
    # Where a blank is the only way to give a text no label, it means that, unless most of the file is blank.
    is_unlabelled = can_say_none or bool(table.label_titles) or 2 * len(rows) < table.count
    given = {row.number: labels for row, labels in zip(rows, sets, strict=True)}
    return [given.get(row.number, None if is_unlabelled else set()) for row in table.rows()]


def _vectors(cells: list[Any]) -> list[set[Any]] | None:
    """Cells such as [0, 1, 0], whose labels are the positions."""
    texts = [str(cell).strip() for cell in cells]
    if len(set(texts)) < 2 or not all(map(_VECTOR.fullmatch, texts)):
        return None
    vectors = [re.findall(r"(?<!\.)[01]", text) for text in texts]
    return (
        [{at for at, bit in enumerate(bits) if bit == "1"} for bits in vectors]
        if len(set(map(len, vectors))) == 1
        else None
    )


def _lists(
    table: Table, rows: list[Row], cells: list[Any], separator: str | None, are_tags: bool
) -> list[list[Any]] | None:
    """Each cell's labels, unless no cell is a list of them. With `are_tags`, a row is expected to have several."""
    lists = list(map(_as_list, cells))
    written = [items for items in lists if items is not None]
    # A class may be named for a range, such as "[0, 10]".
    if all(len(items) == 2 and not isinstance(items[0], str) for items in written) and list not in map(type, cells):
        texts = {cell.strip() for cell in cells if isinstance(cell, str) and not is_blank(cell)}
        parts = {} if written and not separator else _parts(texts, separator, "," if table.kind else _WEAK_SEPARATORS)
        if not separator and all(labels == [text] for text, labels in parts.items()):
            parts |= _parts_at_spaces(set(parts), {label_key(cell) for cell in cells}, are_tags)
        if doubtful := {text for text, labels in parts.items() if labels is None}:
            row, cell = next(pair for pair in zip(rows, cells, strict=True) if str(pair[1]).strip() in doubtful)
            raise ValueError(
                f"{table.place(row.number)} has the label {shorten(cell)!r}, which may be several. Name what "
                "separates them with --label-separator, as in ';' or ' ', or if it is one class, pass "
                "--label-separator none."
            )
        if separator == "none" or not (separator or any(labels != [text] for text, labels in parts.items())):
            return None
        return [parts.get(cell.strip()) or [] if isinstance(cell, str) else [cell] for cell in cells]
    return [_split(cell, separator) if items is None else items for cell, items in zip(cells, lists, strict=True)]


def _parts(texts: set[str], separator: str | None, weak: str) -> dict[str, list[str] | None]:
    """A cell is split if its parts are labels elsewhere in the file. One that is in doubt gets None."""
    inner = {text: match[1] or match[2] or "" for text in texts if (match := _BRACKETS.fullmatch(text))}
    if separator:
        return {text: _split(inner.get(text, text), separator) for text in texts}
    if len(inner) == len(texts) and any(
        not content or re.search(r"[^\d\s], ?\D", content) for content in inner.values()
    ):
        return {text: [part.strip('"') for part in _split(content, ",")] for text, content in inner.items()}

    def pieces(text: str, pattern: str) -> list[str]:
        return [
            part.strip() for part in re.split(pattern, inner.get(text, text) if "," in text else text) if part.strip()
        ]

    finest = {text: pieces(text, f"{_SEPARATORS}|{weak}") for text in texts}
    coarse = {text: pieces(text, _SEPARATORS) for text in texts}
    whole = set(map(label_key, texts))
    cells_with = Counter(
        key for parts in {frozenset(map(label_key, parts)) for parts in coarse.values()} for key in parts
    )

    def settled(text: str) -> list[str] | None:
        for parts in (finest[text], coarse[text]):
            alone = len(coarse[text]) > 1  # if so, this very cell is among those that have its parts
            if len(parts) > 1 and all(
                label_key(part) in whole or cells_with[label_key(part)] > alone for part in parts
            ):
                return parts
        is_doubtful = (
            len(coarse[text]) > 1
            or (text[0] == "{" and "," in text)
            or (len(finest[text]) > 1 and not whole.isdisjoint(map(label_key, finest[text])))
        )
        return None if is_doubtful else [text]

    return {text: settled(text) for text in texts}


def _parts_at_spaces(texts: set[str], known: set[str], are_tags: bool) -> dict[str, list[str] | None]:
    """Split cells whose words are `known` labels, as in a help desk's tags. One that is in doubt gets None.

    Spaces mostly stand within names, so one such cell, like "science fiction", does not show what the file means.
    """
    words = {text: list(map(label_key, text.split())) for text in texts if len(set(text.split())) > 1}
    combined = {text for text in words if known.issuperset(words[text])}
    if combined == set(words) and (are_tags or len(combined) > 1):
        return {text: text.split() for text in combined}
    names = {text for text in words if known.isdisjoint(words[text])}
    if are_tags:  # a tag need never stand alone, but it does recur
        uses = Counter(word for text in texts for word in set(map(label_key, text.split())))
        return dict.fromkeys(text for text in words if any(uses[word] > 1 for word in words[text]))
    return dict.fromkeys(combined if len(combined) >= len(names) else ())


def _split(cell: Any, separator: str | None) -> list[Any]:
    if not isinstance(cell, str) or separator in (None, "none"):
        return [cell]
    return [part.strip() for part in cell.split(str(separator).replace("\\n", "\n").replace("\\t", "\t"))]


def _check_items(table: Table, row: Row, items: list[Any]) -> set[Any]:
    labels = [label.strip() if isinstance(label, str) else label for label in items if not is_blank(label)]
    for label in labels:
        if type_name(label) is None or _is_broken_list(label):
            raise ValueError(
                f'{table.place(row.number)} has {shorten(str(label))!r} for its labels. Write a list like ["a", "b"].'
            )
    return set(labels)


def _read_flags(table: Table, row: Row, columns: Sequence[int]) -> set[Any]:
    flags = {at: flag_of(row.cells[at]) for at in columns}
    for at, flag in flags.items():
        if flag is None:
            cell = shorten(str(row.cells[at]))
            title = shorten(table.columns[at])
            raise ValueError(f"{table.place(row.number)} has {cell!r} for the label {title!r}. Write 1 or 0.")
    return {table.columns[at].strip() for at, flag in flags.items() if flag}


def _as_list(cell: Any) -> list[Any] | None:
    """Return a list cell, or parse one as JSON, Python or NumPy writes it. Any other cell gives None."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and len(cell) < _LONGEST_LIST and re.fullmatch(r"(?s)\[.*\]", text := cell.strip()):
        for parse in (json.loads, _literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return found if isinstance(found := parse(text), list) else None
    return None


def _literal(text: str) -> Any:
    # NumPy leaves out the commas, and Python would then join the strings.
    return ast.literal_eval(re.sub(r"""(?<=[^\s,\[]['"])\s+(?=['"])|(?<=\d)\s+(?=\d+[\d\s]*\]$)""", ",", text))


def _is_broken_list(label: Any) -> bool:
    return isinstance(label, str) and re.match(r"""\[ ?['"“‘]|\[.*,""", label) is not None  # noqa: RUF001
