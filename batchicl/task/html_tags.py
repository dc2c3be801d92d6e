"""Whether a text is HTML or only mentions markup, and which of its angle brackets are tags."""

import re
from html.entities import html5
from typing import NamedTuple


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These elements stand on lines of their own.
BLOCKS = _names(
    "address article aside blockquote body caption center dd details div dl dt fieldset figcaption figure footer form "
    "h1 h2 h3 h4 h5 h6 header hr html legend li main nav ol option p pre section summary table tbody tfoot thead tr ul"
)
CELLS = _names("td th")
# The content of these elements is not shown. Outlook keeps its settings in `xml`.
UNSHOWN = _names("head noscript script style svg template xml")
# These elements have no end tag.
VOID = _names("area base br col embed hr img input link meta source track wbr")
_INLINE = _names(
    "a abbr b bdi bdo big button cite code del dfn em font i iframe ins kbd label mark nobr picture q s samp select "
    "small span strike strong sub sup textarea time title tt u var"
)
_ELEMENTS = BLOCKS | CELLS | UNSHOWN | VOID | _INLINE
# People use these tags alone to break a line.
_BREAKS = _names("br hr p li")

# No part can run past the next "<", apart from a quoted value and a comment, so one search is linear in the text.
_ATTRIBUTE_NAME = r"""[^\s<>="'/]++"""
_ATTRIBUTE_VALUE = r"""(?:"[^"]*+"|'[^']*+'|[^\s<>"'][^\s<>]*+|(?=>))"""  # quoted, bare or empty
_ATTRIBUTE = rf"{_ATTRIBUTE_NAME}(?:\s*+=\s*+{_ATTRIBUTE_VALUE})?+"
_TAG = re.compile(
    rf"""<(?P<slash>/?)(?P<name>[a-z][a-z0-9]*+(?:[:-][a-z0-9]++)*+)(?=[\s/>])
            (?P<attributes>(?:[\s/]*+{_ATTRIBUTE}|(?<=["'])["']){{0,100}}+)[\s/]*+>
        | <!--.*?(?:-->|\Z)                          # a comment
        | <(?:!doctype\s|!\[(?:if\s|endif)|\?xml)[^<>]*+>  # a declaration, or one of Outlook's conditions
        | <[a-z]++\s++[a-z-]++=[^<>]*+\Z              # a tag that an export has cut short
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# Without its semicolon, an entity is more often a part of a link, as in "?page=2&copy=1".
ENTITY = re.compile(r"&(?:#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|[a-zA-Z][a-zA-Z0-9]{1,31};|nbsp\b(?!=))")

# These match what stands before and after a noun in a sentence. The first is matched on two characters.
_BEFORE_NOUN = re.compile(r"|.?[`'\"(]|[\w,] ", re.DOTALL)
_AFTER_NOUN = re.compile(r" [a-z]|[`'\").,?!:;]|\s*\Z")
_TALK_OF_TAGS = re.compile(
    r"(?i)`<|>`"  # a tag in backticks
    r"|> (?:tag|element)s?\b"  # "the <p> tag"
    r"|(?<![\w/.<-])(?:x?html5?|css|markup)\b(?![>:=])"  # a language's name, outside any tag or link
)
_TALK_OF_ENTITIES = re.compile(
    r"(?i)`&|\s&\s|\b(?:html|xml|entit(?:y|ies)|(?:un)?escap(?:e|ing)|ampersands?)\b(?!\S*/)"
)


class Tag(NamedTuple):
    """A tag stands at `text[start:end]`. A comment or a declaration is a tag with an empty name."""

    start: int
    end: int
    name: str
    is_end: bool
    has_values: bool
    """If true, some attribute of the tag has a value."""


def find_tags(text: str) -> list[Tag]:
    """List the tags of a text that is HTML. A plain text has none, even if it mentions some."""
    matches = list(_TAG.finditer(text))
    closed = {match["name"].lower() for match in matches if match["slash"]}
    tags = [_as_tag(match) for match in matches if _is_tag(match, closed)]
    return tags if tags and _is_html(text, tags, closed) else []


def has_tags(text: str) -> bool:
    """Tell whether a text has or mentions any tag of HTML."""
    return any(_as_tag(match).name in _ELEMENTS and _is_tag(match, set()) for match in _TAG.finditer(text))


def is_escaped(text: str) -> bool:
    """Tell whether a text with no tags was escaped for HTML, as "Tom &amp; Jerry" was, and does not ask about that."""
    entities = [match for match in ENTITY.finditer(text) if match[0][1] == "#" or match[0][1:] in html5]
    if not entities or ("<" in text and has_tags(text)):  # escaping would have left no tag
        return False
    # These three signs stand between words anyway, so their place says nothing.
    signs = [match for match in entities if match[0] in ("&amp;", "&lt;", "&gt;")]
    if ENTITY.sub("", text).strip() and all(_is_noun(text, *match.span()) for match in entities):
        return bool(signs) and not _TALK_OF_ENTITIES.search(text)
    return True


def _as_tag(match: re.Match[str]) -> Tag:
    name = match["name"] or ""
    attributes = match["attributes"] or ""
    return Tag(match.start(), match.end(), name.lower(), is_end=bool(match["slash"]), has_values="=" in attributes)


def _is_tag(match: re.Match[str], closed: set[str]) -> bool:
    """Tell a tag from the likes of `List<Button>`, `<order-id>` and `a <b and c> d`.

    `closed` has the names of the text's end tags.
    """
    name, attributes = match["name"], match["attributes"]
    if name is None or name.lower() in closed or "=" in attributes or match[0].endswith("/>"):
        return True
    is_usual_case = name.islower() or name.isupper() or name.lower() == "br"
    return name.lower() in _ELEMENTS and is_usual_case and not attributes


def _is_html(text: str, tags: list[Tag], closed: set[str]) -> bool:
    """Tell whether a text with these tags is HTML, rather than XML or prose that mentions tags."""
    named = [tag for tag in tags if tag.name]
    known = [tag for tag in named if tag.name in _ELEMENTS or tag.name == "o:p"]  # Outlook writes <o:p>.
    is_first_known = bool(known) and known[0] is named[0]
    edges = [0, *(edge for tag in tags for edge in (tag.start, tag.end)), len(text)]
    between = [text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True)]

    is_markup_alone = not any(between)
    if is_markup_alone:
        return len(known) == len(named) or is_first_known
    if not known:
        return False
    is_wrapped = not between[0] and not between[-1] and len(tags) > 1 and named[-1].is_end
    if is_wrapped:
        return is_first_known or not re.fullmatch("[a-z]+", named[0].name)  # Another root makes it XML.
    has_mail_body = {"html", "body"} & closed and any(tag.name in BLOCKS - {"html", "body"} for tag in known)
    if has_mail_body:
        return "`" not in between[0]

    opening_end = tags[1].end if len(tags) > 1 and _is_empty_element(tags[0], tags[1]) else tags[0].end
    opens_with_tag = not between[0] and not _is_noun(text, tags[0].start, opening_end)
    # A message about HTML may well have its own lines broken by <br>, which their places show.
    talks_of_tags = any(tag.name != "br" for tag in known) and _TALK_OF_TAGS.search(text)
    if not opens_with_tag and (talks_of_tags or _mentions_element(text, known, closed)):
        return False
    opened = {tag.name for tag in known if not tag.is_end}
    return any(_is_in_use(text, tag, opened & closed) for tag in known)


def _mentions_element(text: str, tags: list[Tag], closed: set[str]) -> bool:
    """Tell whether a sentence names an element, as in "centre a <div>?", or quotes one that is no part of a line."""
    last_end = {tag.name: tag.end for tag in tags if tag.is_end}
    length = len(text.rstrip())
    for tag, after in zip(tags, [*tags[1:], tags[-1]], strict=True):
        if tag.is_end or tag.name in VOID:
            continue
        if tag.name not in closed and _is_noun(text, tag.start, tag.end):
            return True
        # A mail's body may follow its subject on one line, but then no sentence goes on after it.
        end = last_end.get(tag.name, length)
        is_out_of_place = tag.name not in _INLINE or _is_empty_element(tag, after)
        if is_out_of_place and end < length and _is_noun(text, tag.start, end):
            return True
    return False


def _is_empty_element(tag: Tag, after: Tag) -> bool:
    """Tell whether a tag is closed at once by the tag after it, as in `<p></p>`."""
    return after.is_end and (after.name, after.start) == (tag.name, tag.end)


def _is_in_use(text: str, tag: Tag, paired: set[str]) -> bool:
    """Tell whether this tag is enough to show that the text is HTML."""
    if tag.name in paired:
        return True
    if tag.is_end or _is_noun(text, tag.start, tag.end):
        return False
    is_type_parameter = text[tag.start : tag.end] == "<P>" and text[tag.end : tag.end + 1] in " ("
    starts_a_block = tag.start == 0 and tag.name in BLOCKS and not text[tag.end].isspace()
    return tag.has_values or starts_a_block or (tag.name in _BREAKS and not is_type_parameter)


def _is_noun(text: str, start: int, end: int) -> bool:
    """Tell whether `text[start:end]` stands where a noun would stand in a sentence."""
    return bool(_BEFORE_NOUN.fullmatch(text[max(start - 2, 0) : start]) and _AFTER_NOUN.match(text, end))
