"""Finding which columns of a table hold the text and the label. A column is given by its position."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from batchicl.data.nested import LISTED_FIELDS, find_nested_fields
from batchicl.data.table import SAMPLE_ROWS, Table, is_blank
from batchicl.task.inputs import format_list
from batchicl.task.spelling import flag_of, plain, shorten

# These are the usual titles. The first of each list beats the others, and any other must be the only one in the table.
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
_FILE_NAMES = ("file", "file 2", "filename", "document")
# This matches the title of a column of ids or row numbers, and an empty title.
_IDENTIFIER = re.compile(r"|(.*[ _-])?(id|idx|index|uuid|checksum|no\.?|#)|unnamed: \d+|__index_level_\d+__")
_TRAILING_NUMBER = re.compile(r"[ .-]?\d+$")
# A longer cell is taken for a text, and never for the title of a column of ids. It is a rough choice, not tuned.
_LONGEST_ID_TITLE = 200
# A column may still be one of 0s and 1s if one cell in this many is something else. It is a rough choice, not tuned.
_CELLS_PER_STRAY = 3


def named_column(table: Table, name: str, flag: str) -> int:
    """Find the one column that has this title or subtitle. An error tells the user to name it with the `flag`."""
    by_subtitle = [at for at, subtitle in enumerate(table.subtitles) if title_key(subtitle) == title_key(name)]
    found = _titled_exactly(table, name) or _titled(table, [name]) or by_subtitle
    if not found:
        raise _unclear(table, f"no column {name!r}", flag)
    if len(found) > 1:
        raise _unclear(table, f"several columns {name!r}", flag)
    return found[0]


def label_columns(table: Table, names: str | Sequence[str] | None, texts: Sequence[str] = ()) -> list[int]:
    """Find the label columns: those named, one with a usual name, the only one beside the text, or 0/1 columns."""
    if isinstance(names, str):
        names = [names]
    elif not names and len(table.label_titles) == 1:
        names = table.label_titles
    if not names:
        return _guess_label_columns(table, _known_text_columns(table, texts))
    found = []
    for name in names:
        found += _titled_exactly(table, name) or [named_column(table, name, "--label-column")]
    return list(dict.fromkeys(found))


def _guess_label_columns(table: Table, text_at: list[int]) -> list[int]:
    """Find the label columns by their titles or, where the text columns are known, by their cells."""
    # A label column may be repeated or numbered, with one label in each. So titles are compared without their numbers.
    stems = list(map(title_stem, table.columns))
    candidates = _candidates(table, text_at)
    flags = [at for at in candidates if _could_be_flags(table, at)]

    def with_stem(wanted: Collection[str]) -> list[int]:
        return [at for at, stem in enumerate(stems) if stem in wanted and at not in text_at]

    found = with_stem(["label"]) or with_stem([*LABEL_NAMES, "tags"])
    if len(found) == 1 and stems[found[0]] != "label" and found[0] in flags and len(flags) > 1:
        raise _unclear(table, "several columns of 0s and 1s, of which one or all may be the label", "--label-column")

    if not found and text_at:
        found = [at for at in candidates if _could_be_labels(table, at)]
        filled_flags = [at for at in flags if _filled_cells(table, at)]
        if len(filled_flags) > 1 and set(found) <= set(flags):
            return flags
        if len(candidates) == 1:
            found = candidates
        elif len(found) == 1:
            stem = stems[found[0]]
            found = [at for at in candidates if stems[at] == stem]
    if len({stems[at] for at in found}) != 1:
        raise _unclear(table, "no obvious label column", "--label-column")
    return found


def _answer_column(table: Table, texts: Sequence[str]) -> list[int]:
    """Find the answer column for generation, where repeated cells are no sign of it as they are of labels."""
    text_at = _known_text_columns(table, texts)
    found = _usually_titled(table, _ANSWER_NAMES, text_at) or _usually_titled(table, LABEL_NAMES, text_at)
    if not found and text_at:
        found = _candidates(table, text_at)
    if len(found) != 1:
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
    else:
        found = _guess_text_columns(table, labels or _usually_titled(table, LABEL_NAMES))
        if len(found) != 1:
            raise _unclear(table, "no obvious text column", flag)
    _check_texts_are_whole(table, found)
    return found


def _guess_text_columns(table: Table, label_at: Sequence[int]) -> list[int]:
    """Return every column that is as likely as any other to hold the text."""
    if len(table.columns) == 1 and not label_at and names_text(table.columns[0]):
        return [0]
    if found := _titled(table, TEXT_NAMES[:1], label_at):
        return found
    worded = [at for at in _candidates(table, label_at) if any(map(_has_words, _filled_cells(table, at)))]
    if found := [at for at in _usually_titled(table, TEXT_NAMES, label_at) if at in worded]:
        return found

    # With no familiar name at all, the first row may be data, which must not be taken for a header.
    has_header = label_at or _id_columns(table) or any(names_text(table.columns[at]) for at in worded)
    if not has_header:
        return []
    # The only words at the top of a JSON record may be its type, while its text is nested.
    nested = find_nested_fields(table, _candidates(table, [*label_at, *worded]))
    if any(names_text(path.rpartition(".")[2]) for path in nested):
        return []
    return worded


def example_columns(
    table: Table,
    fields: Sequence[str],
    named: Sequence[str] | None,
    label: str | Sequence[str] | None,
    free_answers: bool = False,
) -> tuple[list[str], list[int], list[int]]:
    """Return the fields, their columns and the label columns, given a template's `fields` and the columns `named`."""
    if named and fields:
        if len(named) != len(fields):
            raise ValueError(f"Give one --text-column for each of the template's fields {list(fields)}, or none.")
        if set(named) == set(fields):  # each column then fills the field of its own name, in whatever order
            named = fields
    elif fields and (len(fields) > 1 or has_columns(table, fields)):
        named = fields

    if free_answers and not label:
        label_at = _answer_column(table, named or ())
    else:
        label_at = label_columns(table, label, named or ())
    text_at = text_columns(table, named, label_at)
    if not fields:
        fields = named if named and len(named) > 1 else ["text"]
    return list(fields), text_at, label_at


def likely_header(texts: Sequence[str], label: str | Sequence[str] | None) -> list[str]:
    """Return the names that a labelled table's header is likely to hold."""
    labels = [label] if isinstance(label, str) else label
    levels = [title for name in labels or () if ">" in name for title in split_titles(name)]
    return [*texts, TEXT_NAMES[0], *(labels or LABEL_NAMES[:1]), *levels]


def is_familiar(title: Any, below: Iterable[Any]) -> bool:
    """Tell whether a cell reads like the title of a column, given the cells `below` it."""
    return plain(title) in TEXT_NAMES + LABEL_NAMES or _is_identifier(title, below)


def names_text(title: Any) -> bool:
    """Tell whether a title, in the singular or the plural, is a word for a text."""
    return plain(title).removesuffix("s") in TEXT_NAMES + _OTHER_TEXT_NAMES


def naming_columns(table: Table) -> list[int]:
    """Return the columns that tell which row is which: any that name a row's file, and the first column of ids.

    Without ids, there are none unless the names of the files differ from row to row.
    """
    ids = _id_columns(table)
    found = _titled(table, _FILE_NAMES) + ids[:1]
    if ids:
        return found
    names = [str([row.cells[at] for at in found]) for row in islice(table.rows(), SAMPLE_ROWS)]
    return found if len(set(names)) == len(names) else []


def has_columns(table: Table, names: Sequence[str]) -> bool:
    """Tell whether the table has a column for each name, whatever its case and spacing."""
    return all(_titled(table, [name]) for name in names)


def title_key(title: str) -> str:
    """Return what a title has in common with its variants in case, spacing and underscores."""
    return plain(title.replace("_", " "))


def title_stem(title: str) -> str:
    """Return a title's key without any number at its end."""
    return _TRAILING_NUMBER.sub("", title_key(title))


def split_titles(name: str) -> list[str]:
    """Return the titles in a name such as "team > reason", which states that those columns are levels."""
    return [title.strip() for title in name.split(">") if title.strip()]


def _titled_exactly(table: Table, name: str) -> list[int]:
    return [at for at, title in enumerate(table.columns) if title == name]


def _titled(table: Table, names: Collection[str], taken: Collection[int] = ()) -> list[int]:
    """Return the columns that have one of these names in any case and spacing, except those that are `taken`."""
    keys = set(map(title_key, names))
    return [at for at, title in enumerate(table.columns) if title_key(title) in keys and at not in taken]


def _usually_titled(table: Table, names: Sequence[str], taken: Collection[int] = ()) -> list[int]:
    """Return the columns that have the first of these names, or else any of them."""
    return _titled(table, names[:1], taken) or _titled(table, names, taken)


def _known_text_columns(table: Table, named: Sequence[str]) -> list[int]:
    """Return the columns that their titles alone show to be texts."""
    return _titled(table, named) if named else _usually_titled(table, TEXT_NAMES)


def _candidates(table: Table, taken: Collection[int]) -> list[int]:
    """Return the columns that are not `taken`, and whose title is neither empty nor that of an id."""
    return [at for at, title in enumerate(table.columns) if at not in taken and not _IDENTIFIER.fullmatch(plain(title))]


def _first_cells(table: Table, column: int) -> Iterator[Any]:
    for row in islice(table.rows(), SAMPLE_ROWS):
        yield row.cells[column]


def _filled_cells(table: Table, column: int) -> list[Any]:
    """Return those of a column's first cells that are not blank."""
    return [cell for cell in _first_cells(table, column) if not is_blank(cell)]


def _id_columns(table: Table) -> list[int]:
    return [at for at, title in enumerate(table.columns) if _is_identifier(title, _first_cells(table, at))]


def _is_identifier(title: Any, below: Iterable[Any]) -> bool:
    """Tell whether a cell is the title of a column of ids, given the cells `below` it."""
    if is_blank(title):
        return False
    name = plain(shorten(title, _LONGEST_ID_TITLE))
    if not _IDENTIFIER.fullmatch(name):
        return False
    if " " not in name and name.removesuffix(".") != "no":
        return True
    # "No" and "Wrong ID" may also be how a text begins, so most of the cells below must have digits.
    has_digits = [re.search(r"\d", str(cell)) is not None for cell in below if not is_blank(cell)]
    return 2 * sum(has_digits) > len(has_digits)


def _could_be_labels(table: Table, column: int) -> bool:
    """Tell whether a column's first cells repeat, and none of them is blank."""
    cells = _filled_cells(table, column)
    has_repeats = len(set(map(str, cells))) < len(cells)
    return has_repeats and len(cells) == min(table.count, SAMPLE_ROWS)


def _could_be_flags(table: Table, column: int) -> bool:
    """Tell whether a column is mostly 0s and 1s. A stray cell is reported by its row, once the column is read."""
    flags = list(map(flag_of, _filled_cells(table, column)))
    has_title = bool(table.columns[column].strip())
    return has_title and _CELLS_PER_STRAY * flags.count(None) <= len(flags)


def _check_texts_are_whole(table: Table, text_at: list[int]) -> None:
    """Refuse texts that a spreadsheet has split at their commas, which leaves their ends in a column with no name."""
    for at in text_at:
        if at + 1 == len(table.columns) or table.columns[at + 1]:
            continue
        for number, cells in table.rows():
            if _has_words(cells[at + 1]):
                raise ValueError(
                    f"{table.place(number)} has {shorten(cells[at + 1])!r} in a column with no name. If that is the "
                    "end of the text, join them again. If not, give the column a name."
                )


def _has_words(cell: Any) -> bool:
    return isinstance(cell, str) and re.search(r"[^\W\d_]{2}", cell) is not None


def _unclear(table: Table, problem: str, flag: str) -> ValueError:
    """Return the error that lists the table's columns, and asks the user to name one with the `flag`."""
    shown = str(list(map(shorten, table.columns)))
    advice = f"Name it with {flag}"
    nested = find_nested_fields(table, range(len(table.columns)))
    if nested:
        shown += f", with the nested fields {format_list(nested, LISTED_FIELDS)}"
    elif not any(is_familiar(title, ()) or names_text(title) for title in table.columns):
        advice += ", or add a header row"
    return ValueError(f"{table.name} has {problem}; its columns are {shown}. {advice}.")
