"""How many examples a task needs, measured by how well independent draws agree."""

import os
import random
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators import Aggregator, ReaderAggregator
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData, TaskSource
from batchicl.lm_model import LMModel
from batchicl.prediction.accuracy import SelfAssessment, estimate_share
from batchicl.studies import plots, spectral
from batchicl.studies.bootstrap import entropy
from batchicl.studies.evaluation import aggregators_for
from batchicl.task.inputs import MAX_EXAMPLES
from batchicl.task.kinds import KINDS
from batchicl.task.spelling import shorten
from batchicl.utils import autocast, drawing
from batchicl.utils.progress import progress_bar

DEFAULT_SHOTS = (1, 2, 4, 8, 16, 32)
SPECTRAL_TEXTS = 200
MAX_ROWS_TO_FIT = 300


@torch.no_grad()
@autocast.suspend()
def shots_needed(
    task: str | os.PathLike[str] | TaskSource,
    model: str | os.PathLike[str] | LMModel,
    method: str | Aggregator = "auto",
    *,
    shots: Sequence[int] = DEFAULT_SHOTS,
    draws: int = 3,
    rows: int = 100,
    tau: float = 0.05,
    xi: float = 0.1,
    plot: drawing.Target = None,
    **model_options: Any,
) -> dict[str, Any]:
    """Find the least number of examples at which two independent draws agree.

    Args:
        task: As in `evaluate`.
        model: Likewise.
        method: Likewise. "reader:zero_shot" is by far the quickest, but less accurate than the default.
        shots: The examples a class that are tried.
        draws: Of each size.
        rows: How many test rows are used.
        tau: The Jensen-Shannon divergence, in nats, that counts as agreeing.
        xi: The share of the rows that may disagree.
        plot: A picture file to draw.

    Returns:
        `stable` (None if never) and the accuracy curve's `knee`, both in examples in all; the `curve`; and
        `spectral`.

    Example:
        >>> analysis.shots_needed("examples/tickets_training.csv", model, shots=[1, 2], draws=2)["stable"]
    """
    if not shots or min(*shots, rows, draws - 1) < 1 or tau <= 0 or not 0 < xi < 1:
        raise ValueError("shots and rows start at 1 and draws at 2; tau must be above 0, and xi between 0 and 1.")
    data = TaskData.load(task).in_scope().checked()
    if not data.kind.single_label:
        raise ValueError(f"{data.name} is a {data.kind} task. Agreement is measured for classification.")
    plan = _disjoint_draws(data, sorted(set(shots)), draws)
    _aggregator(method, "auto")  # an unknown name is refused before the model is loaded
    if not isinstance(model, LMModel):
        model = LMModel.from_pretrained(model, **model_options)
    model = model.with_aggregator(_aggregator(method, model.aggregator))
    if (worded := data.for_saved(model.saved_spec)) is not data:  # its template may rename the text field
        data = worded
        plan = _disjoint_draws(worded, list(plan), draws)
    test = data.test.first(rows)

    classes = sorted(set(data.pool().labels))
    targets = torch.tensor([classes.index(label) if label in classes else -1 for label in test.labels])
    agreement, accuracy = [], []
    for probabilities in _predictions(model, data, plan, test):
        divergences = torch.stack([jensen_shannon(*pair) for pair in combinations(probabilities, 2)])
        agreement.append(float((divergences <= tau).double().mean()))
        accuracy.append(100 * float((probabilities.argmax(-1) == targets).double().mean()))
    sizes = [len(drawn[0]) for drawn in plan.values()]
    result = {
        "task": data.name,
        "stable": next((size for size, share in zip(sizes, agreement, strict=True) if share >= 1 - xi), None),
        "knee": knee(sizes, accuracy),
        "curve": {"shots": list(plan), "examples": sizes, "agreement": agreement, "accuracy": accuracy},
        "rows": len(test),
        "interval": [100 * edge for edge in estimate_share(round(len(test) * accuracy[-1] / 100), len(test))[1]],
        "spectral": _spectral(model, data, xi),
        "all_labels": _with_all_labels(model, data),
    }
    drawing.draw(plot, plots.shots, result, 1 - xi)
    return result


def jensen_shannon(one: Tensor, other: Tensor) -> Tensor:
    return entropy((one + other) / 2) - (entropy(one) + entropy(other)) / 2


def knee(sizes: Sequence[int], accuracy: Sequence[float]) -> int | None:
    """The point that best splits the curve into two least-squares lines. It belongs to both."""

    def squared_error(part: slice) -> float:
        line = np.polyfit(sizes[part], accuracy[part], 1)
        return float(((np.polyval(line, sizes[part]) - accuracy[part]) ** 2).sum())

    errors = {
        sizes[at]: squared_error(slice(at + 1)) + squared_error(slice(at, None)) for at in range(1, len(sizes) - 1)
    }
    return min(errors, key=errors.__getitem__, default=None)


def _aggregator(method: str | Aggregator, default: str | Aggregator) -> Aggregator:
    if method == "frozen":
        raise ValueError("The method frozen is for evaluate. Here, name the base model.")
    (aggregator,) = aggregators_for({"": method}, KINDS["classification"], default).values()
    return aggregator


def _disjoint_draws(task: TaskData, shots: list[int], draws: int) -> dict[int, list[Rows]]:
    """Draws that share an example would agree too well. A size gets as many as the smallest class can fill."""
    groups = list(task.grouped(task.pool(), random.Random(task.name)).values())
    smallest = min(map(len, groups))
    name = shorten(min(groups, key=len).labels[0])
    possible = [count for count in shots if 2 * count <= smallest and count * len(groups) <= MAX_EXAMPLES]
    if not possible:
        raise ValueError(
            f"Two draws need {2 * shots[0]} training rows a class, but {name!r} in {task.name} has {smallest}."
        )
    if possible != shots:
        warnings.warn(f"Stopping at {possible[-1]} a class: {name!r} has {smallest} training rows.", stacklevel=4)
    return {
        count: [
            Rows.join(group.take(range(draw * count, (draw + 1) * count)) for group in groups)
            for draw in range(min(draws, smallest // count))
        ]
        for count in possible
    }


def _predictions(model: LMModel, task: TaskData, plan: dict[int, list[Rows]], test: Rows) -> Iterator[Tensor]:
    """For each size, probabilities [draws, test rows, classes]."""
    aggregator = model.aggregator
    drawn = [rows for each in plan.values() for rows in each]
    everything = Rows.join(drawn)
    index_of = {tuple(text.values()): index for index, text in enumerate(everything.texts)}
    reusable = isinstance(aggregator, ReaderAggregator) and aggregator.config.context == "zero_shot"
    if reusable and len(index_of) <= MAX_EXAMPLES:  # no latent depends on the draw, so each text is read once
        pool = everything.take(index_of.values())
        fit = model.fit(pool.texts, pool.labels, **task.fit_options).predictor_
        place_of = dict(zip(index_of, fit.places, strict=True))
        weights = torch.zeros(len(drawn), len(pool))
        for row, rows in enumerate(drawn):
            weights[row, [place_of[tuple(text.values())] for text in rows.texts]] = 1
        logits = fit.reweighted(weights.to(fit.lm.device))
        probabilities = fit.collect(logits, test.texts, "Predicting").double().softmax(-1).transpose(0, 1)
        yield from probabilities.split([len(each) for each in plan.values()])
        return
    with progress_bar(len(drawn), "Drawing", "draw", enabled=model.engine.progress) as bar:
        for each in plan.values():
            fits = (model.fit(rows.texts, rows.labels, **task.fit_options) for rows in each)
            yield torch.stack([torch.from_numpy(fit.predict_proba(test.texts)) for fit in fits])
            bar.update(len(each))


def _with_all_labels(model: LMModel, task: TaskData) -> list[str] | None:
    """Draws can use only a part of a small file, so this tells of the whole."""
    if len(rows := Rows.join([task.train, task.test])) > MAX_ROWS_TO_FIT:
        return None
    predictor = model.fit(rows.texts, rows.labels, **task.fit_options).predictor_
    return [f"With all {len(rows)} labels:", *SelfAssessment(predictor).estimate().headline()]


def _spectral(model: LMModel, task: TaskData, xi: float) -> dict[str, Any] | None:
    texts = random.Random(0).sample(task.train.texts, min(len(task.train), SPECTRAL_TEXTS))
    try:
        return spectral.spectral_shots(model, texts, xi=xi, instruction=task.instruction, template=task.template)
    except ValueError as error:  # the measured answer stands without it
        warnings.warn(str(error), stacklevel=4)
        return None
