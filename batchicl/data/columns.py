"""Which columns hold the text and the label."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from batchicl.data.nested import find_nested_fields
from batchicl.data.table import Table, is_blank
from batchicl.task.inputs import format_list
from batchicl.task.spelling import flag_of, plain, shorten

# The first of each beats all others. Any other must be the only one of its list in the table.
TEXT_NAMES = ("text", "sentence", "message", "review", "comment", "content", "body", "tweet", "utterance", "input")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "sentiment", "topic", "tag", "answer")
_ANSWER_NAMES = ("label", "answer", "output", "completion", "response", "target", "translation")
# These show that a row is a header, but are too vague to choose among its columns.
_OTHER_TEXT_NAMES = (
    "feedback",
    "description",
    "ticket",
    "complaint",
    "question",
    "query",
    "note",
    "remark",
    "response",
)
_IDENTIFIER = re.compile(r"|(.*[ _-])?(id|idx|index|uuid|checksum|no\.?|#)|unnamed: \d+|__index_level_\d+__")
_NUMBER = re.compile(r"[ .-]?\d+$")
_SAMPLE_ROWS = 200


def named_column(table: Table, name: str, flag: str) -> int:
    by_subtitle = [at for at, subtitle in enumerate(table.subtitles) if _key(subtitle) == _key(name)]
    found = _exactly(table, name) or _matching(table, [name]) or by_subtitle
    if len(found) != 1:
        raise _unclear(table, f"{'several columns' if found else 'no column'} {name!r}", flag)
    return found[0]


def label_columns(table: Table, names: str | Sequence[str] | None, texts: Sequence[str] = ()) -> list[int]:
    """Find the label columns: those named, one with a usual name, the only one beside the text, or 0/1 columns."""
    if (
        names := [names]
        if isinstance(names, str)
        else names or (table.label_titles if len(table.label_titles) == 1 else ())
    ):
        repeated = (_exactly(table, name) or [named_column(table, name, "--label-column")] for name in names)
        return list(dict.fromkeys(at for columns in repeated for at in columns))
    taken = _matching(table, texts) if texts else _usual(table, TEXT_NAMES)
    stems = [_NUMBER.sub("", _key(title)) for title in table.columns]
    flags = [at for at in _candidates(table, taken) if _could_be_flags(table, at)]
    # A label column may be repeated or numbered, with one label in each.
    found = [at for at, stem in enumerate(stems) if stem == "label" and at not in taken] or [
        at for at, stem in enumerate(stems) if stem in (*LABEL_NAMES, "tags") and at not in taken
    ]
    if len(found) == 1 and stems[found[0]] != "label" and found[0] in flags and len(flags) > 1:
        raise _unclear(table, "several columns of 0s and 1s, of which one or all may be the label", "--label-column")
    if not found and taken:
        found = [at for at in _candidates(table, taken) if _could_be_labels(table, at)]
        if sum(bool(_sample(table, at)) for at in flags) > 1 and set(found) <= set(flags):
            return flags
        found = found if len(found) > 1 or len(_candidates(table, taken)) > 1 else _candidates(table, taken)
        found = (
            [at for at in _candidates(table, taken) if found and stems[at] == stems[found[0]]]
            if len(found) == 1
            else found
        )
    if len({stems[at] for at in found}) != 1:
        raise _unclear(table, "no obvious label column", "--label-column")
    return found


def _answer_column(table: Table, texts: Sequence[str]) -> list[int]:
    """Find the answer column for generation, where repeated cells are no sign of it as they are of labels."""
    taken = _matching(table, texts) if texts else _usual(table, TEXT_NAMES)
    found = _usual(table, _ANSWER_NAMES, taken) or _usual(table, LABEL_NAMES, taken)
    if len(found := found or (list(_candidates(table, taken)) if taken else [])) != 1:
        raise _unclear(table, "no obvious column of answers", "--label-column")
    return found


def text_columns(
    table: Table, names: Sequence[str] | None, labels: Sequence[int] = (), flag: str = "--text-column"
) -> list[int]:
    """Find the text columns: those named, one with a usual name, or the only one with words in it."""
    if names:
        found = [named_column(table, name, flag) for name in names]
        if set(labels) & set(found):
            raise _unclear(table, "one column as both text and label", flag)
        return _without_spills(table, found)
    taken = labels or _usual(table, LABEL_NAMES)
    found = _matching(table, TEXT_NAMES[:1], taken)
    if len(table.columns) == 1 and not taken and names_text(table.columns[0]):
        found = [0]
    if not found:
        worded = [at for at in _candidates(table, taken) if any(map(_has_words, _sample(table, at)))]
        found = [at for at in _usual(table, TEXT_NAMES, taken) if at in worded]
        # With no familiar name at all, the first row may be data, which must not be taken for a header.
        has_identifier = any(_is_identifier(title, _cells(table, at)) for at, title in enumerate(table.columns))
        if not found and (taken or has_identifier or any(names_text(table.columns[at]) for at in worded)):
            # The only words at the top of a JSON record may be its type, while its text is nested.
            nested = find_nested_fields(table, _candidates(table, [*taken, *worded]))
            found = [] if any(names_text(path.rpartition(".")[2]) for path in nested) else worded
    if len(found) != 1:
        raise _unclear(table, "no obvious text column", flag)
    return _without_spills(table, found)


def example_columns(
    table: Table,
    fields: Sequence[str],
    named: Sequence[str] | None,
    label: str | Sequence[str] | None,
    free_answers: bool = False,
) -> tuple[list[str], list[int], list[int]]:
    """Return the fields, their columns and the label columns, given a template's `fields` and the columns `named`."""
    if named and fields and len(named) != len(fields):
        raise ValueError(f"Give one --text-column for each of the template's fields {list(fields)}, or none.")
    if fields and (set(named) == set(fields) if named else len(fields) > 1 or has_columns(table, fields)):
        named = fields
    label_at = (
        _answer_column(table, named or ()) if free_answers and not label else label_columns(table, label, named or ())
    )
    found = text_columns(table, named, label_at)
    return list(fields or (named if named and len(named) > 1 else ["text"])), found, label_at


def likely_header(texts: Sequence[str], label: str | Sequence[str] | None) -> list[str]:
    """Names that a labelled table's header is likely to hold."""
    return [*texts, TEXT_NAMES[0], *([label] if isinstance(label, str) else label or LABEL_NAMES[:1])]


def is_familiar(title: Any, below: Iterable[Any]) -> bool:
    """Whether a cell reads like the title of a column."""
    return plain(title) in TEXT_NAMES + LABEL_NAMES or _is_identifier(title, below)


def names_text(title: Any) -> bool:
    return plain(title).removesuffix("s") in TEXT_NAMES + _OTHER_TEXT_NAMES


def naming_columns(table: Table) -> list[int]:
    """Those that tell which row is which: any that name its file, and the first of ids. Empty if they do not."""
    ids = [at for at, title in enumerate(table.columns) if _is_identifier(title, _cells(table, at))]
    found = _matching(table, ["file", "file 2", "filename", "document"]) + ids[:1]
    names = [str([row.cells[at] for at in found]) for row in islice(table.rows(), _SAMPLE_ROWS)]
    return found if ids or len(set(names)) == len(names) else []


def has_columns(table: Table, names: Sequence[str]) -> bool:
    return all(_matching(table, [name]) for name in names)


def _exactly(table: Table, name: str) -> list[int]:
    return [at for at, title in enumerate(table.columns) if title == name]


def _matching(table: Table, names: Collection[str], taken: Collection[int] = ()) -> list[int]:
    keys = set(map(_key, names))
    return [at for at, title in enumerate(table.columns) if _key(title) in keys and at not in taken]


def _key(name: str) -> str:
    return plain(name.replace("_", " "))


def _usual(table: Table, names: Sequence[str], taken: Collection[int] = ()) -> list[int]:
    return _matching(table, names[:1], taken) or _matching(table, names, taken)


def _candidates(table: Table, taken: Collection[int]) -> list[int]:
    return [at for at, title in enumerate(table.columns) if at not in taken and not _IDENTIFIER.fullmatch(plain(title))]


def _cells(table: Table, column: int) -> Iterator[Any]:
    for row in islice(table.rows(), _SAMPLE_ROWS):
        yield row.cells[column]


def _sample(table: Table, column: int) -> list[Any]:
    return [cell for cell in _cells(table, column) if not is_blank(cell)]


def _is_identifier(title: Any, below: Iterable[Any]) -> bool:
    if is_blank(title) or not _IDENTIFIER.fullmatch(name := plain(shorten(title, 200))):
        return False
    if " " not in name and name.removesuffix(".") != "no":
        return True
    # "No" and "Wrong ID" may also be how a text begins.
    numbered = [re.search(r"\d", str(cell)) is not None for cell in below if not is_blank(cell)]
    return 2 * sum(numbered) > len(numbered)


def _could_be_labels(table: Table, column: int) -> bool:
    """Its cells repeat, and none is blank."""
    cells = _sample(table, column)
    return len(set(map(str, cells))) < len(cells) == min(table.count, _SAMPLE_ROWS)


def _could_be_flags(table: Table, column: int) -> bool:
    """A stray cell is reported by its row, once the column is read."""
    flags = list(map(flag_of, _sample(table, column)))
    return bool(table.columns[column].strip()) and 3 * flags.count(None) <= len(flags)


def _without_spills(table: Table, found: list[int]) -> list[int]:
    """A spreadsheet that splits texts at their commas leaves their ends in a column with no name."""
    for at in (at for at in found if "" in table.columns[at + 1 : at + 2]):
        for number, cells in table.rows():
            if _has_words(cells[at + 1]):
                raise ValueError(
                    f"{table.place(number)} has {shorten(cells[at + 1])!r} in a column with no name. If that is the "
                    "end of the text, join them again. If not, give the column a name."
                )
    return found


def _has_words(cell: Any) -> bool:
    return isinstance(cell, str) and re.search(r"[^\W\d_]{2}", cell) is not None


def _unclear(table: Table, problem: str, flag: str) -> ValueError:
    shown = list(map(shorten, table.columns))
    header = (
        "" if any(is_familiar(title, ()) or names_text(title) for title in table.columns) else ", or add a header row"
    )
    if nested := find_nested_fields(table, range(len(table.columns))):
        shown_nested = f"{shown}, with the nested fields {format_list(nested, 8)}"
        return ValueError(f"{table.name} has {problem}; its columns are {shown_nested}. Name it with {flag}.")
    return ValueError(f"{table.name} has {problem}; its columns are {shown}. Name it with {flag}{header}.")
