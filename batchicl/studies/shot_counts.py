"""The number of examples that a task needs, measured by how well independent draws of examples agree."""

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
from batchicl.prediction.accuracy import SelfAssessment
from batchicl.studies import plots, spectral
from batchicl.studies.bootstrap import entropy
from batchicl.studies.methods import aggregators_for
from batchicl.studies.report import accuracy_interval
from batchicl.task.inputs import MAX_EXAMPLES
from batchicl.task.kinds import KINDS
from batchicl.task.spelling import shorten
from batchicl.utils import autocast, drawing
from batchicl.utils.progress import progress_bar

DEFAULT_SHOTS = (1, 2, 4, 8, 16, 32)
# The spectral heuristic reads at most this many training texts, which bounds its cost. It is a rough choice, not tuned.
SPECTRAL_TEXTS = 200
# A task of up to this many rows is also fitted whole, which is then cheap. It is a rough choice, not tuned.
MAX_ROWS_TO_FIT = 300

Plan = dict[int, list[Rows]]
"""A plan maps each number of examples a class to the draws of that size."""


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
    """Find the least number of examples at which models fitted on independent draws agree.

    Args:
        task: A classification task: a task folder, a labelled file, a data set (`name` or `name:subset`), or a
            `TaskSource`.
        model: An `AutoBatchICL`, which is left as it is, or the name of a model to load with `model_options`.
        method: The method to fit, as an `Aggregator` or the name of an aggregator or a baseline. "reader:zero_shot" is
            by far the quickest, but less accurate than the default.
        shots: The numbers of examples of each class to try.
        draws: The number of draws of each size, which is at least 2. No two of them share an example.
        rows: The number of test rows on which the draws are compared.
        tau: The largest Jensen-Shannon divergence, in nats, at which two draws agree on a row.
        xi: The share of the rows on which the draws may disagree.
        plot: The path of a picture to write, which shows agreement and accuracy by the number of examples.

    Returns:
        A dict. `stable` is the least number of examples in all at which the draws agree, or None if they never do.
        `knee` is the number at which the accuracy curve bends. `curve` has the agreement and the accuracy at each size,
        and `spectral` has the result of `spectral_shots`.

    Example:
        >>> analysis.shots_needed("examples/tickets_training.csv", model, shots=[1, 2], draws=2)["stable"]
    """
    if not shots or min(shots) < 1 or rows < 1 or draws < 2 or tau <= 0 or not 0 < xi < 1:
        raise ValueError("shots and rows start at 1 and draws at 2; tau must be above 0, and xi between 0 and 1.")
    data = TaskData.load(task).in_scope().checked()
    if not data.kind.single_label:
        raise ValueError(f"{data.name} is a {data.kind} task. Agreement is measured for classification.")
    plan = _disjoint_draws(data, sorted(set(shots)), draws)
    _aggregator(method, "auto")  # an unknown name is refused before the model is loaded

    if not isinstance(model, LMModel):
        model = LMModel.from_pretrained(model, **model_options)
    model = model.with_aggregator(_aggregator(method, model.aggregator))
    reworded = data.for_saved(model.saved_spec)
    if reworded is not data:  # a saved model's template may rename the text field
        data = reworded
        plan = _disjoint_draws(data, list(plan), draws)

    test = data.test.first(rows)
    agreement, accuracy = _measure_curves(model, data, plan, test, tau)
    sizes = [len(of_size[0]) for of_size in plan.values()]
    stable_sizes = [size for size, share in zip(sizes, agreement, strict=True) if share >= 1 - xi]
    result = {
        "task": data.name,
        "stable": min(stable_sizes, default=None),
        "knee": knee(sizes, accuracy),
        "curve": {"shots": list(plan), "examples": sizes, "agreement": agreement, "accuracy": accuracy},
        "rows": len(test),
        "interval": list(accuracy_interval(accuracy[-1], len(test))),
        "spectral": _spectral_estimate(model, data, xi),
        "all_labels": _describe_whole_fit(model, data),
    }
    drawing.draw(plot, plots.shots, result, 1 - xi)
    return result


def jensen_shannon(one: Tensor, other: Tensor) -> Tensor:
    """Return the Jensen-Shannon divergence between two distributions over the last axis, in nats."""
    return entropy((one + other) / 2) - (entropy(one) + entropy(other)) / 2


def knee(sizes: Sequence[int], accuracy: Sequence[float]) -> int | None:
    """Return the size that best splits the curve into two least-squares lines, which share that point.

    A curve of under three points has no knee.
    """

    def squared_error(part: slice) -> float:
        line = np.polyfit(sizes[part], accuracy[part], 1)
        residuals = np.polyval(line, sizes[part]) - accuracy[part]
        return float((residuals**2).sum())

    errors = {}
    for at in range(1, len(sizes) - 1):
        errors[sizes[at]] = squared_error(slice(at + 1)) + squared_error(slice(at, None))
    return min(errors, key=errors.__getitem__, default=None)


def _aggregator(method: str | Aggregator, default: str | Aggregator) -> Aggregator:
    if method == "frozen":
        raise ValueError("The method frozen is for evaluate. Here, name the base model.")
    (aggregator,) = aggregators_for({"": method}, KINDS["classification"], default).values()
    return aggregator


def _disjoint_draws(task: TaskData, shots: list[int], draws: int) -> Plan:
    """Draw the examples for each size. Draws of one size share no example, since they would then agree too well.

    So a size gets only as many draws as the smallest class can fill, and is left out if that is under two.
    """
    rows_by_class = list(task.grouped(task.pool(), random.Random(task.name)).values())
    smallest_class = min(rows_by_class, key=len)
    fewest_rows = len(smallest_class)
    name = shorten(smallest_class.labels[0])
    possible = [count for count in shots if 2 * count <= fewest_rows and count * len(rows_by_class) <= MAX_EXAMPLES]
    if not possible:
        raise ValueError(
            f"Two draws need {2 * shots[0]} training rows a class, but {name!r} in {task.name} has {fewest_rows}."
        )
    if possible != shots:
        warnings.warn(f"Stopping at {possible[-1]} a class: {name!r} has {fewest_rows} training rows.", stacklevel=4)

    plan: Plan = {}
    for count in possible:
        plan[count] = []
        for draw in range(min(draws, fewest_rows // count)):
            positions = range(draw * count, (draw + 1) * count)
            plan[count].append(Rows.join(rows.take(positions) for rows in rows_by_class))
    return plan


def _measure_curves(
    model: LMModel, task: TaskData, plan: Plan, test: Rows, tau: float
) -> tuple[list[float], list[float]]:
    """Return for each size the share of the test rows on which two draws agree, and the accuracy in per cent."""
    classes = sorted(set(task.pool().labels))
    # A label that no example has gets -1, which is never predicted.
    targets = torch.tensor([classes.index(label) if label in classes else -1 for label in test.labels])
    agreement = []
    accuracy = []
    for probabilities in _predict_draws(model, task, plan, test):
        divergences = torch.stack([jensen_shannon(*pair) for pair in combinations(probabilities, 2)])
        agreement.append(float((divergences <= tau).double().mean()))
        is_right = probabilities.argmax(-1) == targets
        accuracy.append(100 * float(is_right.double().mean()))
    return agreement, accuracy


def _predict_draws(model: LMModel, task: TaskData, plan: Plan, test: Rows) -> Iterator[Tensor]:
    """Yield for each size the probabilities [draws, test rows, classes]."""
    draws = [examples for of_size in plan.values() for examples in of_size]
    pool = _distinct_rows(Rows.join(draws))
    aggregator = model.aggregator
    # In the zero-shot context no latent depends on the draw, so each text need be read only once.
    can_reuse_latents = isinstance(aggregator, ReaderAggregator) and aggregator.config.context == "zero_shot"
    if can_reuse_latents and len(pool) <= MAX_EXAMPLES:
        probabilities = _predict_by_reweighting(model, task, pool, draws, test)
        yield from probabilities.split([len(of_size) for of_size in plan.values()])
        return

    with progress_bar(len(draws), "Drawing", "draw", enabled=model.engine.progress) as bar:
        for of_size in plan.values():
            by_draw = []
            for examples in of_size:
                model.fit(examples.texts, examples.labels, **task.fit_options)
                by_draw.append(torch.from_numpy(model.predict_proba(test.texts)))
            yield torch.stack(by_draw)
            bar.update(len(of_size))


def _distinct_rows(rows: Rows) -> Rows:
    row_of_text = {tuple(text.values()): row for row, text in enumerate(rows.texts)}
    return rows.take(row_of_text.values())


def _predict_by_reweighting(model: LMModel, task: TaskData, pool: Rows, draws: list[Rows], test: Rows) -> Tensor:
    """Return the probabilities [draws, test rows, classes] from one fit on the `pool` of all the draws' examples.

    A draw is then a weighting of the pool, with 1 for its own examples and 0 for the others.
    """
    predictor = model.fit(pool.texts, pool.labels, **task.fit_options).predictor_
    place_of = {tuple(text.values()): place for text, place in zip(pool.texts, predictor.places, strict=True)}
    weights = torch.zeros(len(draws), len(pool))
    for draw, examples in enumerate(draws):
        weights[draw, [place_of[tuple(text.values())] for text in examples.texts]] = 1
    logits = predictor.collect(predictor.reweighted(weights.to(predictor.lm.device)), test.texts, "Predicting")
    return logits.double().softmax(-1).transpose(0, 1)


def _describe_whole_fit(model: LMModel, task: TaskData) -> list[str] | None:
    """Return sentences on the accuracy with all of a small task's labels, of which the draws can use only a part."""
    rows = Rows.join([task.train, task.test])
    if len(rows) > MAX_ROWS_TO_FIT:
        return None
    predictor = model.fit(rows.texts, rows.labels, **task.fit_options).predictor_
    return [f"With all {len(rows)} labels:", *SelfAssessment(predictor).estimate().headline()]


def _spectral_estimate(model: LMModel, task: TaskData, xi: float) -> dict[str, Any] | None:
    """Return the result of `spectral_shots` on a sample of the training texts, or warn and return None."""
    texts = random.Random(0).sample(task.train.texts, min(len(task.train), SPECTRAL_TEXTS))
    try:
        return spectral.spectral_shots(model, texts, xi=xi, instruction=task.instruction, template=task.template)
    except ValueError as error:  # the measured answer stands without the heuristic
        warnings.warn(str(error), stacklevel=4)
        return None
