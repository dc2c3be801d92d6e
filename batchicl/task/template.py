"""Templates such as "Review: {text}\\nSentiment: {label}"."""

import unicodedata
from collections.abc import Sequence
from string import Formatter

Fields = tuple[str, ...]
"""One text is a tuple with a value for each of a template's fields."""


class Template:
    """A template lays out a text and its label. Filling it never interprets the values, so their braces stay braces.

    Attributes:
        fields: The names of the text's fields, in the order in which they first appear.
        lead: The literal text before the first field.
        gap: The spaces just before the label, which the cue leaves out.
        ending: The literal text after the label.
    """

    def __init__(self, source: str) -> None:
        literals, names = _parse(source)
        if names.count("label") != 1 or names[-1] != "label":
            raise ValueError(f"The template must have {{label}} once, after all other fields: {source!r}")
        if len(names) == 1:
            raise ValueError(f"The template needs a field for the input, such as {{text}}: {source!r}")
        if not literals[-2]:
            raise ValueError(f"The template needs something between its last field and {{label}}: {source!r}")
        self.fields = tuple(dict.fromkeys(names[:-1]))
        self._slots = [self.fields.index(name) for name in names[:-1]]
        self.lead, *self._after_slots, self.ending = literals
        # Tokenizers attach a space to the word after it, so the space belongs to the label.
        before_label = self._after_slots[-1]
        self._after_slots[-1] = before_label.rstrip(" ")
        self.gap = before_label[len(self._after_slots[-1]) :]

    def cue(self, values: Fields) -> str:
        """Return the cue, which is the filled template up to the label."""
        pairs = zip(self._slots, self._after_slots, strict=True)
        return self.lead + "".join(values[slot] + literal for slot, literal in pairs)

    def spans(self, values: Fields) -> list[tuple[int, int]]:
        """Return the start and the end of each field's first appearance in the cue."""
        spans: dict[int, tuple[int, int]] = {}
        start = len(self.lead)
        for slot, literal in zip(self._slots, self._after_slots, strict=True):
            spans.setdefault(slot, (start, start + len(values[slot])))
            start += len(values[slot]) + len(literal)
        return list(spans.values())


def as_given(fields: Sequence[str], values: Sequence[str]) -> str | dict[str, str]:
    """Return a text as a caller would pass it: a string if there is one field, and otherwise a dict."""
    return values[0] if len(fields) == 1 else dict(zip(fields, values, strict=True))


def default_template(fields: Sequence[str], answer_title: str) -> str:
    """Return a template with a titled line for each field, and a last line for the label."""
    for name in fields:
        if not isinstance(name, str) or not name or set(name) & set("{}[]:!"):
            raise ValueError(f"The field name {name!r} cannot stand in a template: use text without {{}}[]:!")
    lines = [f"{name[0].upper()}{name[1:].replace('_', ' ')}: {{{name}}}" for name in fields]
    return "\n".join([*lines, f"{answer_title}: {{label}}"])


def _parse(source: str) -> tuple[list[str], list[str]]:
    """Split a template into its n + 1 literals and the n field names between them."""
    try:
        parts = list(Formatter().parse(source))
    except ValueError as error:
        raise ValueError(f"Cannot read the template {source!r}: {error}. Write a literal brace twice.") from error
    literals = [""]
    names = []
    for literal, name, format_spec, conversion in parts:
        literals[-1] += unicodedata.normalize("NFC", literal)
        if name is None:
            continue
        if not name or format_spec or conversion:
            raise ValueError(f"Template fields are plain names, and a literal brace is written twice: {source!r}")
        names.append(name)
        literals.append("")
    return literals, names
