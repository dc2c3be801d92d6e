"""Which examples matter. Examples are numbered in the caller's order."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.analysis import plots
from batchicl.auto import AutoBatchICL, learner_of, predictor_of
from batchicl.lm_predictor import LMPredictor
from batchicl.protocol import Query
from batchicl.student.student import Texts
from batchicl.task.inputs import example_positions, refuse_errors
from batchicl.task.kinds import LABELLING
from batchicl.task.options import Kind
from batchicl.utils import autocast, drawing

# Each example costs a refit.
MAX_LEFT_OUT = 500


@torch.no_grad()
@autocast.suspended()
def influence(
    model: AutoBatchICL, texts: Texts, *, examples: Iterable[int] | None = None, plot: drawing.Target = None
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
    fit = predictor_of(model, "classification")
    chosen = example_positions(range(len(fit.task)) if examples is None else examples, len(fit.task))
    if not 0 < len(chosen) <= MAX_LEFT_OUT:
        raise ValueError(f"influence takes 1 to {MAX_LEFT_OUT} examples. List their positions in examples=.")
    places, targets = torch.tensor(fit.places)[chosen], fit.examples.targets.cpu()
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


def nearest_examples(model: AutoBatchICL, texts: Texts, count: int = 3) -> dict[str, np.ndarray]:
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
@autocast.suspended()
def mislabelled_examples(model: AutoBatchICL, *, plot: drawing.Target = None) -> dict[str, np.ndarray]:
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
    rows, logits = fit.places, fit.aggregator.loo_logits(fit.state).cpu().double().numpy()
    probabilities = softmax(logits[rows] + fit.log_prior, 1)
    doubt = 1 - probabilities[np.arange(len(rows)), fit.examples.targets.cpu().numpy()[fit.places]]
    order = np.argsort(-doubt, kind="stable")
    drawing.draw(plot, plots.examples, _captions(fit, range(len(rows))), doubt, "doubt in the label")
    likeliest = model.classes_[probabilities.argmax(1)]
    return {"example": order, "label": _labels(fit)[order], "likeliest_label": likeliest[order], "doubt": doubt[order]}


def reader_of(model: AutoBatchICL, *kinds: Kind) -> LMPredictor:
    """The model's fit, or the shipped reader's on the same examples."""
    fit = predictor_of(model, *(kinds or LABELLING))
    if isinstance(fit.aggregator, ReaderAggregator):
        return fit
    return learner_of(model).fit(fit.task, ReaderAggregator.default(), fit)


def _labels(fit: LMPredictor) -> np.ndarray:
    if fit.task.kind.multilabel:
        return np.fromiter(fit.task.plain_labels(), dtype=object)
    return fit.task.class_array()[[place for (place,) in fit.task.members]]


def _captions(fit: LMPredictor, examples: Iterable[int]) -> list[str]:
    return [f"{index} [{fit.task.labels[index]}] {' / '.join(fit.task.texts[index])}" for index in examples]
