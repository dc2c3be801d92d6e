"""Which examples, and which words, lead to an answer."""

import html
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Texts
from batchicl.protocol import Query
from batchicl.studies import plots
from batchicl.task.inputs import example_positions, refuse_errors
from batchicl.task.kinds import LABELLING
from batchicl.task.spec import Kind
from batchicl.task.template import Fields
from batchicl.utils import autocast, drawing

# Each example costs a refit.
MAX_LEFT_OUT = 500


@torch.no_grad()
@autocast.suspend()
def influence(
    model: LMModel, texts: Texts, *, examples: Iterable[int] | None = None, plot: drawing.Target = None
) -> np.ndarray:
    """Leave out each example in turn.

    Args:
        model: A fitted model.
        texts: As for `predict`.
        examples: The positions of those to leave out. By default, all.
        plot: A picture file, for the first text.

    Returns:
        [texts, examples] How far the predicted label's probability falls. It is NaN for a class's only example.

    Example:
        >>> analysis.influence(model, ["My card was declined."])
    """
    fit = model.require("classification").predictor_
    chosen = example_positions(range(len(fit.task)) if examples is None else examples, len(fit.task))
    if not 0 < len(chosen) <= MAX_LEFT_OUT:
        raise ValueError(f"influence takes 1 to {MAX_LEFT_OUT} examples. List their positions in examples=.")
    places = torch.tensor(fit.places)[chosen]
    targets = fit.examples.targets.cpu()
    alone = targets.bincount()[targets[places]] == 1
    left_out = one_hot(places, len(targets)) * ~alone[:, None]
    weights = fit.examples.weights * (1 - torch.cat([0 * left_out[:1], left_out])).to(fit.lm.device)
    logits = fit.reweighted(weights)

    def of_prediction(queries: Sequence[Query]) -> Tensor:
        probabilities = logits(queries).softmax(-1)
        return probabilities.take_along_dim(probabilities[:, :1].argmax(-1, keepdim=True), -1)[..., 0]

    kept = fit.collect(of_prediction, texts, "Leaving out")
    result = (kept[:, :1] - kept[:, 1:]).masked_fill(alone, torch.nan).numpy()
    title = "first text: fall in its predicted label's probability without the example"
    drawing.draw(plot, plots.examples, _captions(fit, chosen), result[0], title)
    return result


def nearest_examples(model: LMModel, texts: Texts, count: int = 3) -> dict[str, np.ndarray]:
    """Find the most similar examples, by cosine in the reader's latents.

    Args:
        model: A fitted model.
        texts: As for `predict`.
        count: How many for each text.

    Returns:
        `example`, `label` and `similarity`, each [texts, count].

    Example:
        >>> analysis.nearest_examples(model, ["My card was declined."], count=2)
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    fit = reader_of(model)
    predictions = fit.predict(texts, neighbours=count)
    refuse_errors(predictions.errors)
    assert predictions.neighbours is not None and predictions.similarity is not None
    if not len(predictions.neighbours):
        raise ValueError("There are no texts.")
    return {
        "example": predictions.neighbours,
        "label": _labels(fit)[predictions.neighbours],
        "similarity": predictions.similarity,
    }


@torch.no_grad()
@autocast.suspend()
def mislabelled_examples(model: LMModel, *, plot: drawing.Target = None) -> dict[str, np.ndarray]:
    """Rank the examples by how little the others support their label.

    Args:
        model: A fitted model.
        plot: A picture file to draw.

    Returns:
        Every `example`, the most suspect first, with its `label`, the `likeliest_label`, and its `doubt`: one
        minus the leave-one-out probability of its label.

    Example:
        >>> analysis.mislabelled_examples(model)["example"][:3]
    """
    fit = reader_of(model, "classification")
    assert isinstance(fit.aggregator, ReaderAggregator)
    rows = fit.places
    logits = fit.aggregator.loo_logits(fit.state).cpu().double().numpy()
    probabilities = softmax(logits[rows] + fit.log_prior, 1)
    doubt = 1 - probabilities[np.arange(len(rows)), fit.examples.targets.cpu().numpy()[fit.places]]
    order = np.argsort(-doubt, kind="stable")
    drawing.draw(plot, plots.examples, _captions(fit, range(len(rows))), doubt, "doubt in the label")
    likeliest = model.classes_[probabilities.argmax(1)]
    return {"example": order, "label": _labels(fit)[order], "likeliest_label": likeliest[order], "doubt": doubt[order]}


def reader_of(model: LMModel, *kinds: Kind) -> LMPredictor:
    """The model's fit, or the shipped reader's on the same examples."""
    fit = model.require(*(kinds or LABELLING)).predictor_
    if isinstance(fit.aggregator, ReaderAggregator):
        return fit
    return fit.refit(fit.task, ReaderAggregator.default())


def _labels(fit: LMPredictor) -> np.ndarray:
    if fit.task.kind.multilabel:
        return np.fromiter(fit.task.plain_labels(), dtype=object)
    return fit.task.class_array()[[place for (place,) in fit.task.members]]


def _captions(fit: LMPredictor, examples: Iterable[int]) -> list[str]:
    return [f"{index} [{fit.task.labels[index]}] {' / '.join(fit.task.texts[index])}" for index in examples]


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
        lines = [("text", _quote(self.text)), ("answer", f"{self.prediction!r} ({self.confidence:.0%})")]
        strong = [effect for effect in self.words[:MAX_SHOWN_WORDS] if abs(effect.nats) >= MIN_SHOWN_EFFECT]
        for label in dict.fromkeys(effect.label for effect in strong):
            shown = ", ".join(f"{_quote(words)} {nats:+.1f}" for words, moved, nats in strong if moved == label)
            lines.append(("words", shown if label == self.prediction else f"for {label!r}: {shown}"))
        return lines + [
            (f"example {number}", f"{_quote(text)} is {label!r} (similarity {similarity:.2f})")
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


def explain(model: LMModel, texts: Texts, count: int = 3) -> Explanations:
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
    fit = model.require(*LABELLING).predictor_
    reader = reader_of(model)
    queries = fit.task.read_texts(texts)
    near = reader.predict(queries, neighbours=count)
    assert near.neighbours is not None and near.similarity is not None
    predictions = near if reader is fit else fit.predict(queries)
    refuse_errors(predictions.errors | near.errors)
    labels = fit.task.plain_labels()
    answers = predictions.labels(model.classes_.astype(object))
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
    falls = (odds[0] - odds[1:])[:, labels]
    classes = fit.task.class_array().astype(object)[labels]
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


def _quote(text: str) -> str:
    return repr(text if len(text) <= MAX_SHOWN_CHARACTERS else text[: MAX_SHOWN_CHARACTERS - 3] + "...")
