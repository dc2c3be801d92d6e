"""Texts with their spans marked, as HTML. Whatever users wrote is escaped, and nothing is loaded."""

import html
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from batchicl.task.inputs import paired_lists

Spans = Sequence[Mapping[str, Any]] | None

_PAGE = (
    '<!doctype html>\n<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n<title>Spans</title>\n'
    '<body style="font:16px system-ui,sans-serif;max-width:52em;margin:2em auto;padding:0 1em">\n'
)


class Highlighted:
    """Texts with their spans marked, which a notebook shows and `save` writes as a page."""

    def __init__(self, rows: Iterable[tuple[str, Spans]]) -> None:
        self.rows = rows

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the texts to an HTML file."""
        with Path(path).open("w", encoding="utf-8", errors="replace") as file:
            file.write(_PAGE)
            file.writelines(self._paragraphs())

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(self._paragraphs())}</div>'

    def _paragraphs(self) -> Iterator[str]:
        for text, spans in self.rows:
            yield f'<p dir="auto" style="white-space:pre-wrap;line-height:2">{_marked_text(text, spans)}</p>\n'


def _marked_text(text: str, spans: Spans) -> str:
    """Return a text as HTML with its spans marked. Where spans overlap, the one that starts first has the overlap."""
    parts = []
    done = 0
    for span in sorted(spans or (), key=lambda span: span["start"]):
        start = max(span["start"], done)
        end = max(span["end"], done)
        parts += [html.escape(text[done:start]), _mark(text[start:end], span)]
        done = end
    parts.append(html.escape(text[done:]))
    return "".join(parts)


def _mark(words: str, span: Mapping[str, Any]) -> str:
    """Return a span's words as HTML, followed by its label. A label has the same colour wherever it appears."""
    label = str(span["label"])
    hue = zlib.crc32(label.encode(errors="replace")) % 360
    style = f"background:hsl({hue} 75% 55% / 0.3);color:inherit;border-radius:.3em;padding:.1em .3em"
    title = f' title="score {float(span["score"]):.2f}"' if "score" in span else ""
    caption = f'<small style="margin-left:.5em;font-weight:600;opacity:.75">{html.escape(label)}</small>'
    return f'<mark style="{style}"{title}>{html.escape(words)}{caption}</mark>'


def highlight(texts: Iterable[str], spans: Iterable[Spans]) -> Highlighted:
    """Mark the spans in their texts.

    Args:
        texts: The texts, as strings.
        spans: A list of spans for each text, as `extract` gives them or `fit` takes them.

    Returns:
        An object that a notebook shows, and whose `save(path)` writes an HTML file.

    Example:
        >>> analysis.highlight(["Fly to Oslo."], [[{"start": 7, "end": 11, "label": "city"}]]).save("spans.html")
    """
    return Highlighted(list(zip(*paired_lists(texts, spans), strict=True)))
