"""The explanations that `explain` returns, and how they print in a terminal and in a notebook."""

import html
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchicl.studies.word_effects import Effect
from batchicl.task.origins import PERSON

# These limits only keep a printed explanation short, and are rough choices.
# At most this many of the strongest words are shown.
MAX_SHOWN_WORDS = 5
# A word is shown only if its effect is at least this many nats.
MIN_SHOWN_EFFECT = 0.1
# A text is shortened to this many characters.
MAX_SHOWN_CHARACTERS = 200
_ELLIPSIS = "..."


class Neighbour(NamedTuple):
    """A neighbour is an example that resembles the explained text."""

    example: int
    """This is the example's position among those that the model was given."""
    text: str
    label: Any
    similarity: float
    source: str = PERSON
    """The source of the label is "person", or the name of a teacher."""


@dataclass(frozen=True)
class Explanation:
    """An explanation gives one text's answer, the nearest examples, and the words that led to the answer."""

    text: str
    prediction: Any
    confidence: float
    examples: list[Neighbour]
    words: list[Effect]
    """The words' effects are listed with the strongest first. A text that equals a person's example has none."""

    def lines(self) -> list[tuple[str, str]]:
        """Return each line's title and content. Users' text is quoted, so that no control character gets through."""
        lines = [("text", _quote(self.text)), ("answer", f"{self.prediction!r} ({self.confidence:.0%})")]

        shown_by_label: dict[Any, list[str]] = {}
        for effect in self.words[:MAX_SHOWN_WORDS]:
            if abs(effect.nats) >= MIN_SHOWN_EFFECT:
                shown_by_label.setdefault(effect.label, []).append(f"{_quote(effect.words)} {effect.nats:+.1f}")
        for label, shown in shown_by_label.items():
            content = ", ".join(shown)
            lines.append(("words", content if label == self.prediction else f"for {label!r}: {content}"))

        for position, text, label, similarity, source in self.examples:
            said_by = "" if source == PERSON else f", says the teacher {_quote(source)}"
            lines.append((f"example {position}", f"{_quote(text)} is {label!r}{said_by} (similarity {similarity:.2f})"))
        return lines

    def __str__(self) -> str:
        return "\n".join(f"{title:<12} {content}" for title, content in self.lines())

    def _repr_html_(self) -> str:
        style = 'style="text-align:left"'
        rows = [
            f"<tr><th {style}>{title}</th><td {style}>{html.escape(content)}</td></tr>"
            for title, content in self.lines()
        ]
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


class Explanations(list[Explanation]):
    """This list of explanations prints as a block for each text."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return "<br>".join(explanation._repr_html_() for explanation in self)


def _quote(text: str) -> str:
    if len(text) > MAX_SHOWN_CHARACTERS:
        text = text[: MAX_SHOWN_CHARACTERS - len(_ELLIPSIS)] + _ELLIPSIS
    return repr(text)
