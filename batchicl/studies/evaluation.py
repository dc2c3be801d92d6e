"""The comparison of methods on the same draws of the same tasks."""

import operator
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import softmax

from batchicl.aggregators import Aggregator
from batchicl.aggregators.choice import rows_that_trained
from batchicl.data.in_memory import is_table
from batchicl.data.tasks import TaskData, load_tasks
from batchicl.lm_model import LMModel
from batchicl.prediction.abstention import check_rows
from batchicl.prediction.model import Model
from batchicl.studies.baselines import ParallelLogits, Prompt, ZeroShot
from batchicl.studies.cells import RunResult
from batchicl.studies.methods import Choices, aggregators_for, with_titles
from batchicl.studies.report import Report
from batchicl.studies.runner import FitExtras, Runner
from batchicl.studies.scoring import CALIBRATION_ROWS
from batchicl.task.inputs import MAX_EXAMPLES, WrongTypeError
from batchicl.task.prior import Prior, checked_prior
from batchicl.task.spelling import shorten
from batchicl.utils.hashing import row_digest
from batchicl.utils.progress import progress_bar

DEFAULT_METHODS = ("auto", "zero_shot", "prompt", "prompt_calibrated", "parallel_logits")
# Probabilities are raised to this before a logarithm. It is near the smallest float, so only zeros really change.
_TINY_PROBABILITY = 1e-300
_HOW_TO_SCORE = "use batchicl score FILE --model FOLDER, or in Python model.score(texts, labels)"
_REFITS = (
    "These figures are not those of the model as it was fitted or saved. evaluate sets the model's examples aside, and "
    f"refits it on rows of the task. To score the model as it is, {_HOW_TO_SCORE}."
)


def evaluate(
    tasks: Any,
    model: str | os.PathLike[str] | LMModel,
    methods: Sequence[str | Aggregator] | Mapping[str, str | Aggregator] = DEFAULT_METHODS,
    *,
    shots: int | Sequence[int] | Literal["all"] = 8,
    draws: int = 3,
    rows: int = 200,
    orders: int = 3,
    max_new_tokens: int | None = None,
    wrong_labels: float = 0.0,
    shuffled_labels: bool = False,
    unlabelled: int = 0,
    off_topic: int = 0,
    prior: Prior | None = None,
    descriptions: bool = False,
    precision: float | None = None,
    output: str | os.PathLike[str] | None = None,
    **model_options: Any,
) -> Report:
    """Compare methods on some tasks, giving every method the same examples and the same test rows.

    Every method is fitted anew on examples from the task. To score a fitted model as it is, use `compare`.

    Args:
        tasks: One task, a list of tasks, or a dict from names to tasks. Each is a task folder, a labelled file, a data
            set (`name` or `name:subset`), a `TaskSource`, a DataFrame, a `Dataset` or a `DatasetDict`.
        model: An `AutoBatchICL`, which is left as it is, or the name of a model to load with `model_options`. Any
            examples that it has are not used, and a warning says so.
        methods: The methods to compare, each a name or an `Aggregator`, in a list or in a dict from their titles. A
            name is an aggregator's, a baseline's, `reader:CONTEXT`, or "frozen", which is a trained model without
            what it learned. A method is left out where the task's kind or the model rules it out.
        shots: The number of examples of each class, or for other kinds of task, in all. A list tries several numbers.
            With `descriptions` it may be 0. "all" gives every training row, in one draw.
        draws: The number of times that examples are drawn at random. The report averages over the draws.
        rows: The number of test rows to use, from the start of each task's.
        orders: The number of orders of the examples in which the plain prompt is tried, on the first draw.
        max_new_tokens: The most tokens that a generated answer may have. The default is enough for the examples'
            answers, and at least 64.
        wrong_labels: The share of the examples that are given another class's label.
        shuffled_labels: Whether to run each method again with the labels dealt to the examples at random, as a control.
        unlabelled: The number of a classification task's training texts that `fit` gets without their labels.
        off_topic: The number of texts that no class fits to give to `fit`, taken from the test rows that are not used.
        prior: How common the classes are taken to be: "balanced", "examples", "unlabelled", or a dict of shares.
            The baselines do not get it.
        descriptions: Whether `fit` gets a description of each class: the task's own, or else the label's wording.
        precision: A target precision, such as 0.95. The report then tells how many rows can be answered at it.
        output: The folder in which to save the report. Results that it holds already are not computed again.

    Returns:
        A `Report`, with a row of measures for each task, number of shots and method.

    Example:
        >>> print(analysis.evaluate("examples/tickets_training.csv", model, ["auto"], shots=2, draws=1).table())
    """
    # Whatever can be refused is refused before the model is loaded.
    uses_all_rows = shots == "all"
    if uses_all_rows:
        shots = MAX_EXAMPLES
        draws = 1
    shot_counts = [shots] if isinstance(shots, int) else list(map(operator.index, shots))  # type: ignore[arg-type]
    extras = FitExtras(unlabelled, off_topic, prior, descriptions)
    _check_counts(shot_counts, draws, rows, orders, max_new_tokens, extras)
    if precision is not None:
        check_rows(CALIBRATION_ROWS, precision)
    if not 0 <= wrong_labels <= 1:
        raise ValueError(f"wrong_labels is a share, from 0 to 1, not {wrong_labels}.")
    choices = with_titles(methods)
    data = _load_tasks(tasks)
    for task in data:
        checked_prior(extras.keywords(task, rows).get("prior"), task.train.classes(), unlabelled > 0)
        if not uses_all_rows:
            _warn_of_too_few_rows(task, max(shot_counts))
    for kind in {task.kind for task in data}:
        aggregators_for(choices, kind, "auto")  # refuses an unknown name
    folder = None if output is None else Path(output)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    model = _load_model(model, model_options)
    if model.is_fitted:
        warnings.warn(_REFITS, stacklevel=2)
    trained_rows = model.trained_rows | rows_that_trained(*choices.values())
    data = [_drop_trained_rows(task.for_saved(model.saved_spec), trained_rows) for task in data]
    runner_for = cache(lambda variant: Runner(variant, max_new_tokens, rows, folder, wrong_labels, extras))
    runner = runner_for(model)
    frozen_model = model.without_training() if "frozen" in choices.values() else None
    plan = list(_plan_cells(data, model, choices, shot_counts, draws, shuffled_labels))
    if not plan:
        raise ValueError("None of the methods can run these tasks on this model.")

    cells = []
    reordered = []
    with progress_bar(len(plan), "Evaluating", "cell", enabled=model.engine.progress) as bar:
        for planned in plan:
            own_runner = runner_for(frozen_model) if planned.choice == "frozen" else runner
            cell, *in_other_orders = _run_planned(own_runner, planned, orders, uses_all_rows)
            cells.append(cell)
            reordered += in_other_orders
            bar.update()

    report = Report(cells, reordered, runner.about | {"wrong_labels": wrong_labels, "precision": precision}, precision)
    if folder:
        report.save(folder)
    return report


def _check_counts(
    shot_counts: list[int], draws: int, rows: int, orders: int, max_new_tokens: int | None, extras: FitExtras
) -> None:
    counts = [draws, rows, orders]
    if max_new_tokens is not None:
        counts.append(max_new_tokens)
    fewest_shots = 0 if extras.descriptions else 1
    if not shot_counts or min(shot_counts) < fewest_shots or min(counts) < 1:
        raise ValueError("shots, draws, rows, orders and max_new_tokens must each be at least 1.")
    fewest_texts = min(extras.unlabelled, extras.off_topic)
    if fewest_texts < 0:
        raise ValueError(f"unlabelled and off_topic are numbers of texts, not {fewest_texts}.")


def _load_tasks(given: Any) -> list[TaskData]:
    """Load and check the tasks. One task may be given by itself, and several in any iterable."""
    if isinstance(given, Iterable) and not (isinstance(given, str | Mapping) or is_table(given)):
        given = list(given)
    tasks = load_tasks(given)
    names = [task.name for task in tasks]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Give at least one task, each with a name of its own, not {names}.")
    return [task.checked() for task in tasks]


def _warn_of_too_few_rows(task: TaskData, shots: int) -> None:
    label, size = task.smallest_class()
    if size < shots:
        part = f"the class {shorten(label)!r}" if task.kind.single_label else "the pool"
        warnings.warn(f"In {task.name}, {part} has only {size} of the {shots} examples asked for.", stacklevel=3)


def _load_model(model: str | os.PathLike[str] | LMModel, options: dict[str, Any]) -> LMModel:
    if isinstance(model, Model) and not isinstance(model, LMModel):
        raise WrongTypeError(f"evaluate refits a model's LM, and a student has none. To score it, {_HOW_TO_SCORE}.")
    if not isinstance(model, LMModel):
        return LMModel.from_pretrained(model, **options)
    if options:
        raise WrongTypeError(f"{list(options)} cannot apply to a model that is already loaded.")
    return model


def _drop_trained_rows(task: TaskData, trained_rows: Collection[str]) -> TaskData:
    """Return the task without the test rows that the model was trained on. They stay out of the examples too."""
    if not trained_rows:
        return task
    new_rows = [row for row, text in enumerate(task.test.texts) if row_digest(text.values()) not in trained_rows]
    dropped = len(task.test) - len(new_rows)
    if not dropped:
        return task
    if not new_rows:
        message = f"The model was trained on every test row of {task.name}, so these figures flatter it. Use new rows."
        warnings.warn(message, stacklevel=3)
        return replace(task, name=f"{task.name} (trained on)")
    warnings.warn(f"Leaving out {dropped:,} test rows of {task.name}, which the model was trained on.", stacklevel=3)
    return replace(task, train=task.pool(), test=task.test.take(new_rows))


class _PlannedCell(NamedTuple):
    task: TaskData
    shots: int
    draw: int
    title: str
    choice: str | Aggregator | None
    """The choice is the method as the user gave it under this title. A title that "auto" was changed to has None."""
    aggregator: Aggregator
    shuffled: bool = False


def _plan_cells(
    tasks: list[TaskData], model: LMModel, choices: Choices, shot_counts: list[int], draws: int, shuffled_labels: bool
) -> Iterator[_PlannedCell]:
    """Yield every cell that can run, each followed by its control with shuffled labels if that is asked for."""
    aggregators = {kind: aggregators_for(choices, kind, model.aggregator) for kind in {task.kind for task in tasks}}
    for task, shots, draw in product(tasks, shot_counts, range(draws)):
        for title, aggregator in aggregators[task.kind].items():
            if not _can_run(aggregator, task, shots, model):
                continue
            planned = _PlannedCell(task, shots, draw, title, choices.get(title), aggregator)
            yield planned
            if shuffled_labels and not isinstance(aggregator, ZeroShot):
                yield planned._replace(title=f"{title}, shuffled labels", shuffled=True)


def _can_run(aggregator: Aggregator, task: TaskData, shots: int, model: LMModel) -> bool:
    if isinstance(aggregator, ParallelLogits) and model.engine.why_not_parallel:
        return False
    if shots > 0:
        return True
    needs_no_examples = isinstance(aggregator, ZeroShot) or "descriptions" in aggregator.extras
    return needs_no_examples and task.kind.has_classes


def _run_planned(runner: Runner, planned: _PlannedCell, orders: int, uses_all_rows: bool) -> list[RunResult]:
    """Return the planned cell's result. For the plain prompt's first draw, its results in other orders follow."""
    task, shots, draw, title, choice, aggregator, shuffled = planned
    results = [runner.run(title, aggregator, task, shots, draw, shuffled)]
    if choice == "prompt_calibrated":
        results = [_remove_label_bias(results[0])]
    if choice == "prompt" and draw == 0 and not shuffled:
        results += [runner.run(title, Prompt(order=order), task, shots, draw) for order in range(1, orders)]
    if uses_all_rows:  # the report shows how many rows there were, not how many were asked for
        pool_size = len(task.pool())
        results = [replace(result, shots=pool_size) for result in results]
    return results


def _remove_label_bias(cell: RunResult) -> RunResult:
    """Subtract each label's mean log-probability over the unlabelled test rows, which no other method gets to see."""
    logits = np.log(np.clip(cell.predictions, _TINY_PROBABILITY, None))
    return replace(cell, predictions=softmax(logits - logits.mean(0), 1).tolist())
