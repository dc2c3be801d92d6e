"""Examples in HTML: whether a task is about the markup itself, and their spans in the text that it shows."""

from collections.abc import Sequence
from typing import Any

from batchicl.task import structured
from batchicl.task.copied import CopiedFields, KeyPath
from batchicl.task.html_tags import ENTITY, find_tags, has_tags
from batchicl.task.markup import show, show_joined, without_markup
from batchicl.task.span_forms import Span
from batchicl.task.template import Fields


def spans_as_shown(text: Fields, spans: Sequence[Span]) -> tuple[Span, ...]:
    """Move an example's spans to the text that it shows."""
    shown = show_joined(text)
    return tuple(Span(*shown.from_source(start, end), label) for start, end, label in spans)


def spans_in_source(text: Fields, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the spans that a model has found in the shown text back to the source."""
    shown = show_joined(text)
    source = "\n".join(text)
    edges = (shown.to_source(span["start"], span["end"]) for span in spans)
    return [
        span | {"start": start, "end": end, "text": source[start:end]}
        for span, (start, end) in zip(spans, edges, strict=True)
    ]


def spans_need_markup(texts: Sequence[Fields], spans: Sequence[Sequence[Span]]) -> bool:
    """Tell whether some span lies within a tag, as the address of a link does."""
    return any(span.start >= span.end for moved in map(spans_as_shown, texts, spans) for span in moved)


def objects_need_markup(texts: Sequence[Fields], objects: Sequence[Any], schema: structured.Schema) -> bool:
    """Tell whether some field of the JSON answers is always copied from the source, but not from what it shows."""
    shown = list(map(without_markup, texts))
    if shown == list(texts):
        return False
    return bool(_copied_paths(texts, objects, schema) - _copied_paths(shown, objects, schema))


def _copied_paths(texts: Sequence[Fields], objects: Sequence[Any], schema: structured.Schema) -> set[KeyPath]:
    copied = CopiedFields.find(texts, objects, schema)
    return {field.path for field in copied.fields} if copied else set()


def strings_need_markup(texts: Sequence[Fields], answers: Sequence[str]) -> bool:
    """Tell whether free answers may depend on markup, as in repairing HTML or turning it into Markdown.

    They may if any answer has markup, or if most texts do. But a wrapper that is the same on all says nothing.
    """
    if any(has_tags(answer) or ENTITY.search(answer) for answer in answers):
        return True
    marked_up = [source for source in map("\n".join, texts) if has_tags(source) or show(source).text != source]
    wrappers = {tuple(source[tag.start : tag.end] for tag in find_tags(source)) for source in marked_up}
    is_one_wrapper = len(marked_up) > 1 and len(wrappers) == 1 and () not in wrappers
    are_most_marked_up = 2 * len(marked_up) > len(texts)
    return are_most_marked_up and not is_one_wrapper
