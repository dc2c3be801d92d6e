"""`Span`, and the forms in which callers and labelling tools write one."""

import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchicl.task.inputs import WrongTypeError, is_missing, is_several

# Labelling tools use these keys for a span's start, its end and its label.
_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels"))


class Span(NamedTuple):
    """A span is the labelled part `text[start:end]` of a text. Its offsets count code points."""

    start: int
    end: int
    label: Any


QuotedSpan = tuple[Span, str | None]
"""A span as the caller gave it comes with the "text" that it quotes, or with None."""


def is_span(item: Any) -> bool:
    """Tell whether an item has the form of a span: a dict with a span's keys, or a triple (start, end, label)."""
    if isinstance(item, Mapping):
        return all(not set(names).isdisjoint(item) for names in _KEYS)
    return isinstance(item, list | tuple) and len(item) == 3 and all(map(_is_offset, item[:2]))


def read_spans(label: Any, where: str) -> list[QuotedSpan]:
    """Read the spans in one example's label, without checking their offsets. Errors call the label by `where`."""
    items: Any = label.get("entities") if isinstance(label, Mapping) else label  # as in spaCy's training data
    if not is_several(items) or not all(map(is_span, items)):
        raise WrongTypeError(
            f'{where} must be a list like [{{"start": 0, "end": 4, "label": "city"}}], not {label!r:.60}.'
        )
    return [_read_span(item, where) for item in items]


def _read_span(item: Any, where: str) -> QuotedSpan:
    quoted = None
    if isinstance(item, Mapping):
        if not is_missing(item.get("text")):
            quoted = item["text"]
        item = [next(item[name] for name in names if name in item) for names in _KEYS]
    start, end, label = item
    if is_several(label) and len(label) == 1:
        label = label[0]
    try:
        return Span(_as_offset(start), _as_offset(end), label), quoted
    except (TypeError, ValueError):
        raise WrongTypeError(f"In {where}, start and end must be whole numbers, not {item[:2]!r:.60}.") from None


def _is_offset(edge: Any) -> bool:
    if hasattr(edge, "__index__"):
        return True
    return isinstance(edge, float | str) and bool(re.fullmatch(r"\d+(\.0)?", str(edge)))


def _as_offset(edge: Any) -> int:
    """Convert an offset to an integer. Tables write 7 as 7.0 or "7"."""
    number: Any = float(edge) if isinstance(edge, str) else edge
    return int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)
