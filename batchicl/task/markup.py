"""The text that HTML shows, and where each of its characters stands in the source."""

import html
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from html.parser import HTMLParser
from typing import NamedTuple

from batchicl.task.html_tags import BLOCKS, CELLS, ENTITY, UNSHOWN, VOID, Tag, find_tags, is_escaped
from batchicl.task.spelling import compose
from batchicl.task.template import Fields

# An export may escape a text that was HTML, or escaped, already. Layers beyond this many stay as they are, which bounds
# the time. It is a rough choice, not tuned.
MAX_LAYERS = 4

_PIECE = re.compile(
    rf"(?P<entity>{ENTITY.pattern})"
    r"|(?P<space>[ \t\r\n\f]+)"
    r"|[^&\s]+(?: [^&\s]+)*"  # words with single spaces between them
    r"|.",
    re.DOTALL,
)
# A no-break space is a space. A soft hyphen, a zero-width space and a byte order mark show nothing.
_AS_SHOWN = str.maketrans("\xa0", " ", "\r\xad\u200b\ufeff")
_HIDING_STYLE = re.compile(r"(?i)(?<![\w-])display\s*:\s*none")
_SPACING_STYLE = re.compile(r"(?i)white-space\s*:\s*(?:pre|break-spaces)")


class Shown(NamedTuple):
    """A source shows this text. The character `text[at]` comes from `source[starts[at] : ends[at]]`."""

    text: str
    starts: Sequence[int]
    ends: Sequence[int]

    def to_source(self, start: int, end: int) -> tuple[int, int]:
        """Move a span that is not empty from the shown text to the source."""
        return self.starts[start], self.ends[end - 1]

    def from_source(self, start: int, end: int) -> tuple[int, int]:
        """Move a span from the source to the shown text. It is empty there if it held only markup."""
        start, end = bisect_right(self.ends, start), bisect_left(self.starts, end)
        part = self.text[start:end]
        start += len(part) - len(part.lstrip())
        return start, start + len(part.strip())


def without_markup(text: Fields) -> Fields:
    """Replace each field that is HTML by the text that it shows. Any other field stays just as it is."""
    for value in text:
        if "<" in value or "&" in value:  # most texts have neither, and a student reads millions
            return tuple(show(value).text for value in text)
    return text


def show(source: str) -> Shown:
    """Read a text as a browser would show it, if it is HTML."""
    shown = Shown(source, range(len(source)), range(1, len(source) + 1))
    for layer in range(MAX_LAYERS):
        tags = find_tags(shown.text)
        if not tags and not is_escaped(shown.text):
            break
        inner = _Renderer(shown.text, tags).render()
        if layer > 0:  # These offsets count in the layer before, and must be traced back to the source.
            starts = [shown.starts[start] for start in inner.starts]
            ends = [shown.ends[end - 1] for end in inner.ends]
            inner = Shown(inner.text, starts, ends)
        shown = inner
    return shown


def show_joined(text: Fields) -> Shown:
    """Show each field of a text, and join the fields with line breaks, which is how the offsets of spans count."""
    parts = list(map(show, text))
    if len(parts) == 1:
        return parts[0]
    starts: list[int] = []
    ends: list[int] = []
    offset = 0
    for value, part in zip(text, parts, strict=True):
        starts += [offset + start for start in (*part.starts, len(value))]
        ends += [offset + end for end in (*part.ends, len(value) + 1)]
        offset += len(value) + 1
    return Shown("\n".join(part.text for part in parts), starts[:-1], ends[:-1])


def _for_parser(source: str, tags: list[Tag]) -> str:
    """Make a copy of the same length in which only the `tags` look like markup.

    The parser would drop `<john@example.com>` as a tag, and takes quadratic time over brackets that never close. The
    copy has one line, so that the parser's columns are offsets.
    """
    parts = []
    done = 0
    for tag in tags:
        parts.append("_" * (tag.start - done))
        if tag.name:
            parts.append(source[tag.start : tag.end])
        else:  # A comment or a declaration becomes a processing instruction, which the parser passes over.
            parts.append("<?".ljust(tag.end - tag.start - 1, "_") + ">")
        done = tag.end
    return "".join([*parts, "_" * (len(source) - done)]).replace("\n", " ")


class _Element(NamedTuple):
    """An open element says what holds for the text inside it."""

    name: str = ""
    is_hidden: bool = False
    is_block: bool = False
    is_preformatted: bool = False


class _Renderer(HTMLParser):
    """A renderer writes out the text between the tags of one source, and notes where each character came from."""

    def __init__(self, source: str, tags: list[Tag]) -> None:
        super().__init__()
        self._source = source
        self._tags = tags
        self._open = [_Element()]
        self._open_counts = Counter[str]()
        self._characters: list[str] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._line_has_text = False
        self._line_is_open = False  # a paragraph of only a no-break space is an empty line
        self._is_after_break = False

    def render(self) -> Shown:
        self.feed(_for_parser(self._source, self._tags))
        self.close()
        text = "".join(self._characters)
        kept = slice(len(text) - len(text.lstrip()), len(text.rstrip()))
        return Shown(text[kept], self._starts[kept], self._ends[kept])

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        # The end tags of <head>, <p> and <li> may be left out.
        if tag == "body":
            self._close("head")
        elif tag in ("p", "li") and self._open[-1].name == tag:
            self._close(tag)
        self._separate(tag)
        if tag in VOID:
            return
        outer = self._open[-1]
        values = dict(attrs)
        style = values.get("style") or ""
        is_unshown = tag in UNSHOWN or (tag == "title" and outer.name in ("", "html"))
        is_hidden = outer.is_hidden or is_unshown or "hidden" in values or bool(_HIDING_STYLE.search(style))
        is_preformatted = outer.is_preformatted or tag == "pre" or bool(_SPACING_STYLE.search(style))
        self._open.append(_Element(tag, is_hidden, outer.is_block or tag in BLOCKS, is_preformatted))
        self._open_counts[tag] += 1

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._separate(tag)

    def handle_endtag(self, tag: str) -> None:
        self._separate(tag)
        self._close(tag)

    def handle_data(self, data: str) -> None:
        element = self._open[-1]
        if element.is_hidden:
            return
        start = self.getpos()[1]
        for piece in _PIECE.finditer(self._source, start, start + len(data)):
            if piece["entity"]:
                self._write_entity(piece)
            elif piece["space"] and not element.is_preformatted:
                self._write_space(piece, element)
            elif piece[0] == "\N{NO-BREAK SPACE}":
                self._write(" ", *piece.span())
            else:
                self._copy(piece)

    def _close(self, name: str) -> None:
        """Close the innermost element of this name, with all that were left open inside it."""
        wanted = self._open_counts[name] - 1
        while self._open_counts[name] > wanted >= 0:
            self._open_counts[self._open.pop().name] -= 1

    def _separate(self, name: str) -> None:
        """Write the line break or the space that a tag stands for."""
        if self._open[-1].is_hidden:
            return
        at = self.getpos()[1]
        if name == "br" or (name in BLOCKS and self._line_is_open):
            while self._characters and self._characters[-1] in " \t":
                del self._characters[-1], self._starts[-1], self._ends[-1]
            self._write("\n", at, at + 1)
        elif name in CELLS and self._line_has_text and self._characters[-1] != " ":
            self._write(" ", at, at + 1)
        self._is_after_break |= name == "br" or name in BLOCKS

    def _write_space(self, piece: re.Match[str], element: _Element) -> None:
        """Write white space from the source. Within a block it collapses, unless it parts the words of one line.

        A browser would collapse that too, but then a text wrapped in HTML would differ from its plain version.
        """
        if self._is_after_break:
            return
        is_within_line = piece.pos < piece.start() and piece.end() < piece.endpos and "\n" not in piece[0]
        if not element.is_block or is_within_line:
            self._copy(piece)
        elif self._line_has_text and not self._ends_in_written_space():
            self._write(" ", *piece.span())

    def _ends_in_written_space(self) -> bool:
        """Tell whether the output ends in a space that absorbs the next one.

        A no-break space does not: editors write two spaces as a no-break space and a plain one.
        """
        return self._characters[-1] == " " and self._source[self._starts[-1]] not in "&\N{NO-BREAK SPACE}"

    def _write_entity(self, piece: re.Match[str]) -> None:
        """Write the character that an entity stands for. A combining accent joins the character before it."""
        decoded = html.unescape(piece[0]).translate(_AS_SHOWN)
        if not decoded:
            return
        if len(decoded) > 1 and decoded.endswith(";"):  # No entity has this name.
            self._copy(piece)
            return
        composed = compose(self._characters[-1] + decoded) if self._characters else ""
        if len(composed) == 1:
            self._characters[-1] = composed
            self._ends[-1] = piece.end()
        else:
            self._write(decoded, *piece.span())

    def _write(self, text: str, start: int, end: int) -> None:
        """Add characters that stand for `source[start:end]` as a whole."""
        self._add(text, [start] * len(text), [end] * len(text))

    def _copy(self, piece: re.Match[str]) -> None:
        """Add characters as the source has them."""
        start, end = piece.span()
        self._add(piece[0], range(start, end), range(start + 1, end + 1))

    def _add(self, text: str, starts: Sequence[int], ends: Sequence[int]) -> None:
        self._characters += text
        self._starts += starts
        self._ends += ends
        self._line_is_open = not text.endswith("\n")
        self._line_has_text = self._line_is_open and (self._line_has_text or not text.isspace())
        self._is_after_break = False
