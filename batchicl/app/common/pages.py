"""Reports as single pages that load nothing. Users' text gets into one only through `tag`, or escaped."""

import html
from collections.abc import Iterable

_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; max-width: 52em; margin: 1em auto; padding: 0 1em }
body { overflow-wrap: anywhere }
table { width: 100%; border-collapse: collapse }
td, th { padding: .3em .4em; text-align: start; vertical-align: top; border-bottom: 1px solid #8884 }
th { overflow-wrap: normal } meter { display: block; width: 100%; max-width: 9em } small { opacity: .7 }
li { margin-bottom: .6em } q { display: block; opacity: .8 } code { background: #8882; padding: .1em .3em }
"""


def tag(name: str, text: object) -> str:
    """Return an element that holds the text, escaped, and is laid out in the direction of the text's script."""
    return f'<{name} dir="auto">{html.escape(str(text))}</{name}>'


def folded(heading: str, parts: Iterable[str]) -> str:
    """Fold some parts away under a heading that opens them. Both are HTML."""
    return f"<details><summary>{heading}</summary>{''.join(parts)}</details>"


def as_page(title: str, parts: Iterable[str], style: str = "") -> str:
    """Return a whole page from its parts, which are HTML. `style` adds to the CSS that all reports share."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{html.escape(title)}</title><style>{_STYLE}{style}</style>"
    return f'<!doctype html><html lang="en">{head}{"".join(parts)}'
