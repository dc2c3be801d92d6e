"""Which examples matter. Examples are numbered in the caller's order."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from batchicl import autocast
from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.reader.distinct import feature_rows
from batchicl.analysis import plots
from batchicl.auto import AutoBatchICL, Texts, fit_of, learner_of
from batchicl.fitted import Fitted
from batchicl.protocol import Query
from batchicl.task.inputs import example_positions

# Each example costs a refit.
MAX_LEFT_OUT = 500


@torch.no_grad()
@autocast.suspended()
def influence(
    model: AutoBatchICL, texts: Texts, *, examples: Iterable[int] | None = None, plot: plots.Target = None
) -> np.ndarray:
    """[texts, examples] How far the predicted label's probability falls when an example is left out.

    It is NaN for the only example of a class. `examples` narrows the columns. The plot is of the first text.
    """
    fit = fit_of(model, "classification")
    chosen = example_positions(range(len(fit.task)) if examples is None else examples, len(fit.task))
    if not 0 < len(chosen) <= MAX_LEFT_OUT:
        raise ValueError(f"influence takes 1 to {MAX_LEFT_OUT} examples. List their positions in examples=.")
    places, targets = torch.tensor(fit.places)[chosen], fit.examples.targets.cpu()
    alone = targets.bincount()[targets[places]] == 1
    left_out = one_hot(places, len(targets)) * ~alone[:, None]
    weights = fit.examples.weights * (1 - torch.cat([0 * left_out[:1], left_out])).to(fit.lm.device)
    logits = fit.aggregator.reweighted(fit.lm, fit.state, fit.examples, weights)

    def of_prediction(queries: Sequence[Query]) -> Tensor:
        probabilities = logits(queries).softmax(-1)
        return probabilities.take_along_dim(probabilities[:, :1].argmax(-1, keepdim=True), -1)[..., 0]

    kept = fit.collect(of_prediction, texts, "Leaving out")
    result = (kept[:, :1] - kept[:, 1:]).masked_fill(alone, torch.nan).numpy()
    title = "first text: fall in its predicted label's probability without the example"
    plots.draw(plot, plots.examples, _captions(fit, chosen), result[0], title)
    return result


@torch.no_grad()
def nearest_examples(model: AutoBatchICL, texts: Texts, count: int = 3) -> dict[str, np.ndarray]:
    """`example`, its `label` and its cosine `similarity` in the reader's latents, each [texts, count]."""
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    fit, rows = _reader(model)
    state = fit.state
    points = normalize(state.views.points(state.features), dim=-1)

    def cosines(queries: Sequence[Query]) -> Tensor:
        return (normalize(state.views.points(state.featuriser.of_queries(fit.lm, queries)), dim=-1) @ points.T)[:, rows]

    similarity, example = fit.collect(cosines, texts, "Comparing").topk(min(count, len(rows)))
    return {"example": example.numpy(), "label": _labels(fit)[example.numpy()], "similarity": similarity.numpy()}


@torch.no_grad()
@autocast.suspended()
def mislabelled_examples(model: AutoBatchICL, *, plot: plots.Target = None) -> dict[str, np.ndarray]:
    """Every `example`, the most suspect first, with its `label`, the `likeliest_label`, and its `doubt`.

    Doubt is one minus the probability that the reader gives to the example's label, from leave-one-out scores.
    """
    fit, rows = _reader(model)
    assert isinstance(fit.aggregator, ReaderAggregator)
    probabilities = fit.aggregator.read(fit.state, fit.state.scores)[rows].cpu().double().softmax(-1).numpy()
    doubt = 1 - probabilities[np.arange(len(rows)), fit.examples.targets.cpu().numpy()[fit.places]]
    order = np.argsort(-doubt, kind="stable")
    plots.draw(plot, plots.examples, _captions(fit, range(len(rows))), doubt, "doubt in the label")
    likeliest = model.classes_[probabilities.argmax(1)]
    return {"example": order, "label": _labels(fit)[order], "likeliest_label": likeliest[order], "doubt": doubt[order]}


def _reader(model: AutoBatchICL) -> tuple[Fitted, list[int]]:
    """The model's fit, or the shipped reader's on the same examples; and where its state has each of them."""
    fit = fit_of(model, "classification")
    if not isinstance(fit.aggregator, ReaderAggregator):
        fit = learner_of(model).fit(fit.task, ReaderAggregator.default(), fit)
    rows = feature_rows(fit.examples)
    return fit, [rows[place] for place in fit.places]


def _labels(fit: Fitted) -> np.ndarray:
    return fit.task.class_array()[fit.examples.targets.cpu().numpy()[fit.places]]


def _captions(fit: Fitted, examples: Iterable[int]) -> list[str]:
    return [f"{index} [{fit.task.labels[index]}] {' / '.join(fit.task.texts[index])}" for index in examples]
