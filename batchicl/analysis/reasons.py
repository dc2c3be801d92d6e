"""Why a text got its answer: the examples that are most like it, and the words that moved it."""

import html
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchicl.analysis.explanations import reader_of
from batchicl.auto import AutoBatchICL, predictor_of
from batchicl.lm_predictor import LMPredictor
from batchicl.student.student import Texts
from batchicl.task.inputs import refuse_errors
from batchicl.task.kinds import LABELLING
from batchicl.task.template import Fields

# Each costs a pass. In a longer text, runs of words are left out together.
MAX_SPANS = 32
MAX_SHOWN_WORDS, MIN_SHOWN_EFFECT, MAX_SHOWN_CHARACTERS = 5, 0.1, 200
# An ideograph is a word by itself.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")


class Neighbour(NamedTuple):
    example: int
    text: str
    label: Any
    similarity: float


class Effect(NamedTuple):
    words: str
    label: Any
    nats: float
    """How far that label's log-odds fall without the words. Below 0, they speak against it."""


@dataclass(frozen=True)
class Explanation:
    text: str
    prediction: Any
    confidence: float
    examples: list[Neighbour]
    words: list[Effect]
    """The strongest first. There are none for a text that equals an example."""

    def lines(self) -> list[tuple[str, str]]:
        """Titles and contents. Users' text is quoted, so that no control character gets through."""
        lines = [("text", _quoted(self.text)), ("answer", f"{self.prediction!r} ({self.confidence:.0%})")]
        strong = [effect for effect in self.words[:MAX_SHOWN_WORDS] if abs(effect.nats) >= MIN_SHOWN_EFFECT]
        for label in dict.fromkeys(effect.label for effect in strong):
            shown = ", ".join(f"{_quoted(words)} {nats:+.1f}" for words, moved, nats in strong if moved == label)
            lines.append(("words", shown if label == self.prediction else f"for {label!r}: {shown}"))
        return lines + [
            (f"example {number}", f"{_quoted(text)} is {label!r} (similarity {similarity:.2f})")
            for number, text, label, similarity in self.examples
        ]

    def __str__(self) -> str:
        return "\n".join(f"{title:<12} {content}" for title, content in self.lines())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (f"<tr>{cell('th', title)}{cell('td', html.escape(content))}</tr>" for title, content in self.lines())
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


class Explanations(list[Explanation]):
    def __repr__(self) -> str:
        return "\n\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return "<br>".join(each._repr_html_() for each in self)


def explain(model: AutoBatchICL, texts: Texts, count: int = 3) -> Explanations:
    """Tell why each text got its answer. Leaving out its words costs up to 32 more passes for each.

    Args:
        model: A fitted model.
        texts: As for `predict`.
        count: How many of the nearest examples are shown.

    Returns:
        A list that prints well. Each item has `prediction`, `confidence`, `examples` and `words`.

    Example:
        >>> print(analysis.explain(model, ["My card was declined."]))
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    fit, reader = predictor_of(model, *LABELLING), reader_of(model)
    queries = fit.task.read_texts(texts)
    near = reader.predict(queries, neighbours=count)
    assert near.neighbours is not None and near.similarity is not None
    predictions = near if reader is fit else fit.predict(queries)
    refuse_errors(predictions.errors | near.errors)
    labels, answers = fit.task.plain_labels(), predictions.labels(model.classes_.astype(object))
    known = set(map(fit.support.shared.without, fit.task.texts))
    result = Explanations()
    for row, (query, read) in enumerate(zip(queries, map(fit.support.shared.without, queries), strict=True)):
        pairs = zip(near.neighbours[row].tolist(), near.similarity[row].tolist(), strict=True)
        examples = [Neighbour(at, " / ".join(fit.task.texts[at]), _plain(labels[at]), cosine) for at, cosine in pairs]
        words = [] if read in known else _effects(fit, read, predictions.chosen[row])
        result.append(Explanation(" / ".join(query), answers[row], float(predictions.confidence[row]), examples, words))
    return result


def _effects(fit: LMPredictor, text: Fields, chosen: np.ndarray) -> list[Effect]:
    spans = _spans(text)
    if len(spans) < 2:
        return []
    shortened = [
        (*text[:field], f"{text[field][:start].rstrip()}{text[field][stop:]}".strip(), *text[field + 1 :])
        for field, start, stop in spans
    ]
    probabilities = fit.predict([text, *shortened]).probabilities.clip(1e-12, 1 - 1e-12)
    odds = np.log(probabilities / (1 - probabilities))
    labels = np.flatnonzero(chosen) if chosen.any() else probabilities[:1].argmax(1)
    falls, classes = (odds[0] - odds[1:])[:, labels], fit.task.class_array().astype(object)[labels]
    effects = [
        Effect(text[field][start:stop], classes[np.abs(fall).argmax()], float(fall[np.abs(fall).argmax()]))
        for (field, start, stop), fall in zip(spans, falls, strict=True)
    ]
    return sorted(effects, key=lambda effect: -abs(effect.nats))


def _spans(text: Fields) -> list[tuple[int, int, int]]:
    """The field, start and end of each word, or run of words."""
    words = [list(_WORD.finditer(value)) for value in text]
    size = max(1, math.ceil(sum(map(len, words)) / MAX_SPANS))
    return [
        (field, matches[at].start(), matches[min(at + size, len(matches)) - 1].end())
        for field, matches in enumerate(words)
        for at in range(0, len(matches), size)
    ]


def _plain(label: Any) -> Any:
    if isinstance(label, list):
        return list(map(_plain, label))
    return label.item() if isinstance(label, np.generic) else label


def _quoted(text: str) -> str:
    return repr(text if len(text) <= MAX_SHOWN_CHARACTERS else text[: MAX_SHOWN_CHARACTERS - 3] + "...")
