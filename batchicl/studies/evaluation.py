"""Runs methods on the same draws of the same tasks."""

import operator
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.special import softmax

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import build_named, identity_of, import_choice, names, resolve
from batchicl.data.labelled import as_known
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData, TaskSource
from batchicl.lm_model import LMModel
from batchicl.prediction.calibration import check_rows
from batchicl.studies.baselines import ParallelLogits, Prompt, ZeroShot
from batchicl.studies.cells import CALIBRATION_ROWS, Method, Predict, RunResult, run_cell
from batchicl.studies.report import Report
from batchicl.task.inputs import MAX_EXAMPLES, WrongTypeError
from batchicl.task.kinds import TaskKind, default_wording
from batchicl.task.prior import Prior, checked_prior
from batchicl.task.spelling import shorten
from batchicl.utils.hashing import digest_of, row_digest
from batchicl.utils.progress import progress_bar

DEFAULT_METHODS = ("auto", "zero_shot", "prompt", "prompt_calibrated", "parallel_logits")
MIN_NEW_TOKENS = 64
_BASELINES: dict[str, type[Aggregator]] = {
    "zero_shot": ZeroShot,
    "prompt": Prompt,
    "prompt_calibrated": Prompt,
    "parallel_logits": ParallelLogits,
}


def evaluate(
    tasks: Iterable[str | os.PathLike[str] | TaskSource],
    model: str | os.PathLike[str] | LMModel,
    methods: Sequence[str] | Mapping[str, str | Aggregator] = DEFAULT_METHODS,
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
    """Compare methods, each with the same examples and test rows.

    Args:
        tasks: Task folders, data sets (`name` or `name:subset`), or `TaskSource`s.
        model: An `AutoBatchICL`, which is left as it is, or a name to load with `model_options`.
        methods: Names of aggregators and baselines, `reader:CONTEXT`, "frozen", or a dict from a title to a name or an
            `Aggregator`. "frozen" is a trained model without what it learned. A method is left out
            where the task's kind or the model rules it out.
        shots: Examples of each class; for other kinds of task, in all. With `descriptions` it may be 0.
            "all" gives every training row, in one draw.
        draws: How many times examples are drawn.
        rows: How many of each task's first test rows are used.
        orders: In how many orders the plain prompt is tried, on the first draw.
        max_new_tokens: For generation. By default, enough for the examples' answers, and at least 64.
        wrong_labels: The share of the examples that are given another class's label.
        shuffled_labels: Also run each method with the labels dealt to the examples at random, as a control.
        unlabelled: How many of a classification task's training texts are given to `fit` without their labels.
        off_topic: How many of the later test rows that no class fits are given to `fit`.
        prior: As in `fit`.
        descriptions: Give `fit` the task's descriptions, or else each label's wording as its description.
        precision: Also measure how many rows are answered under this promise.
        output: A folder for the report. Results that it holds already are not computed again.

    Returns:
        A `Report`.

    Example:
        >>> print(analysis.evaluate("examples/tickets_training.csv", model, ["auto"], shots=2, draws=1).table())
    """
    if everything := shots == "all":
        shots = MAX_EXAMPLES
        draws = 1
    shots = [shots] if isinstance(shots, int) else list(map(operator.index, shots))
    if (
        not shots
        or min(min(shots) + descriptions, draws, rows, orders, 1 if max_new_tokens is None else max_new_tokens) < 1
    ):
        raise ValueError("shots, draws, rows, orders and max_new_tokens must each be at least 1.")
    if min(unlabelled, off_topic) < 0:
        raise ValueError(f"unlabelled and off_topic are numbers of texts, not {min(unlabelled, off_topic)}.")
    if precision is not None:
        check_rows(CALIBRATION_ROWS, precision)
    extras = _Extras(unlabelled, off_topic, prior, descriptions, rows)
    if not 0 <= wrong_labels <= 1:
        raise ValueError(f"wrong_labels is a share, from 0 to 1, not {wrong_labels}.")
    choices = dict(methods) if isinstance(methods, Mapping) else {name: name for name in methods}
    data = _checked_tasks([tasks] if isinstance(tasks, str | os.PathLike | TaskSource) else tasks)
    for task in data:
        checked_prior(extras.of(task).get("prior"), task.train.classes(), unlabelled > 0)
        smallest, most = task.smallest_class()
        if not everything and most < max(shots):
            part = f"the class {shorten(smallest)!r}" if task.kind.single_label else "the pool"
            warnings.warn(
                f"In {task.name}, {part} has only {most} of the {max(shots)} examples asked for.", stacklevel=2
            )
    for kind in (kinds := {task.kind for task in data}):
        aggregators_for(choices, kind, "auto")  # an unknown name is refused before the model is loaded
    folder = None if output is None else Path(output)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(model, LMModel):
        model = LMModel.from_pretrained(model, **model_options)
    elif model_options:
        raise WrongTypeError(f"{list(model_options)} cannot apply to a model that is already loaded.")
    data = [_drop_trained_rows(task.for_saved(model.saved_spec), model.trained_rows) for task in data]
    aggregators = {kind: aggregators_for(choices, kind, model.aggregator) for kind in kinds}
    runner_of = cache(lambda variant: _Runner(variant, max_new_tokens, rows, folder, wrong_labels, extras))
    runner = runner_of(model)
    frozen = "frozen" in choices.values() and model.without_training()

    plan = [
        (task, count, draw, title, aggregator, shuffled)
        for task, count, draw in product(data, shots, range(draws))
        for title, aggregator in aggregators[task.kind].items()
        if not (isinstance(aggregator, ParallelLogits) and model.engine.why_not_parallel)
        if count or isinstance(aggregator, ZeroShot) or "descriptions" in aggregator.extras
        if count or task.kind.has_classes
        for shuffled in (False, True)
        if not shuffled or (shuffled_labels and not isinstance(aggregator, ZeroShot))
    ]
    if not plan:
        raise ValueError("None of the methods can run these tasks on this model.")
    cells, reordered = [], []
    with progress_bar(len(plan), "Evaluating", "cell", enabled=model.engine.progress) as bar:
        for task, count, draw, title, aggregator, shuffled in plan:
            chosen = runner_of(frozen) if choices.get(title) == "frozen" else runner
            cell = chosen.run(
                title + (", shuffled labels" if shuffled else ""), aggregator, task, count, draw, shuffled
            )
            cell = replace(cell, shots=len(task.pool())) if everything else cell
            cells.append(_remove_label_bias(cell) if choices.get(title) == "prompt_calibrated" else cell)
            if choices.get(title) == "prompt" and draw == 0 and not shuffled:
                reordered += [
                    replace(runner.run(title, Prompt(order=order), task, count, 0), shots=cell.shots)
                    for order in range(1, orders)
                ]
            bar.update()
    report = Report(cells, reordered, runner.about | {"wrong_labels": wrong_labels, "precision": precision}, precision)
    if folder:
        report.save(folder)
    return report


@dataclass(frozen=True)
class _Extras:
    unlabelled: int
    off_topic: int
    prior: Prior | None
    descriptions: bool
    rows: int

    def of(self, task: TaskData) -> dict[str, Any]:
        """Keywords of `fit`."""
        if not task.kind.has_classes:
            return {}
        given: dict[str, Any] = {"unlabelled": task.pool().texts[: self.unlabelled]}
        if self.descriptions:
            given["descriptions"] = {label: default_wording(label) for label in task.train.classes()}
            given["descriptions"] |= dict(task.descriptions)
        if task.kind.single_label:
            later = zip(task.test.texts[self.rows :], task.test.labels[self.rows :], strict=True)
            given["off_topic"] = [text for text, label in later if label is None][: self.off_topic]
            given["prior"] = self.prior
            if isinstance(self.prior, Mapping):
                given["prior"] = dict(
                    zip(as_known([*self.prior], task.train.classes()), self.prior.values(), strict=True)
                )
        return {name: value for name, value in given.items() if value}


class _Runner:
    def __init__(
        self,
        model: LMModel,
        max_new_tokens: int | None,
        rows: int,
        folder: Path | None,
        wrong_labels: float,
        extras: _Extras,
    ) -> None:
        self.model = model
        self.rows = rows
        self.folder = folder
        self.wrong_labels = wrong_labels
        about = model.engine.about()
        identity = model.engine.identity()
        # The sequential context keeps an eighth of the window for the answer.
        self.most_tokens = about.pop("window") // 8
        self.max_new_tokens = max_new_tokens and min(max_new_tokens, self.most_tokens)
        self.about = {"batchicl": version("batchicl"), **about, "weights": identity["the model"]}
        self.about["max_new_tokens"] = self.max_new_tokens
        self.identity = digest_of(self.about, identity, model.saved_spec)
        self.extras = extras
        self.about |= {name: value for name, value in vars(extras).items() if name != "rows"}
        self._done: dict[Any, RunResult] = {}

    def run(
        self, title: str, aggregator: Aggregator, task: TaskData, shots: int, draw: int, shuffled: bool = False
    ) -> RunResult:
        taken = [
            "unlabelled",
            *aggregator.extras,
            *(["prior"] if not isinstance(aggregator, tuple(_BASELINES.values())) else []),
        ]
        extras = {name: value for name, value in self.extras.of(task).items() if name in taken}

        def fit(task: TaskData, examples: Rows) -> Predict:
            model = self.model.with_aggregator(aggregator)
            options = task.fit_options
            if not examples:  # which would have shown the fields
                options["template"] = task.task(task.train).spec.template
            model.fit(examples.texts, examples.given_labels, **options, **extras)
            if not task.kind.has_classes:
                predictor = model.predictor_
                tokens = self.max_new_tokens or min(
                    max(predictor.bound.room_to_answer, MIN_NEW_TOKENS), self.most_tokens
                )
                return lambda texts: predictor.predict(texts, max_new_tokens=tokens).strings()
            return partial(model.predictor_.predict, scope="off_topic" in aggregator.extras)

        identity = self.identity, identity_of(aggregator), digest_of(repr(extras))
        key = identity, task.name, shots, draw, shuffled
        if key not in self._done:  # the plain and the calibrated prompt share their passes
            method = Method(
                title, identity, fit, not isinstance(aggregator, ZeroShot), shuffled, (*extras.get("descriptions", ()),)
            )
            self._done[key] = run_cell(method, task, shots, draw, self.rows, self.folder, self.wrong_labels)
        return replace(self._done[key], method=title)


def _checked_tasks(sources: Iterable[str | os.PathLike[str] | TaskSource]) -> list[TaskData]:
    tasks = [TaskData.load(source) for source in sources]
    if len({task.name for task in tasks}) < max(len(tasks), 1):
        raise ValueError(f"Give at least one task, each with a name of its own, not {[task.name for task in tasks]}.")
    return [task.checked() for task in tasks]


def _drop_trained_rows(task: TaskData, trained_rows: Collection[str]) -> TaskData:
    """Without the test rows that the model was trained on. They stay out of the examples too."""
    digests = [row_digest(text.values()) for text in task.test.texts] if trained_rows else []
    seen = [row for row, digest in enumerate(digests) if digest in trained_rows]
    if not seen:
        return task
    if len(seen) == len(task.test):
        message = f"The model was trained on every test row of {task.name}, so these figures flatter it. Use new rows."
        warnings.warn(message, stacklevel=3)
        return replace(task, name=f"{task.name} (trained on)")
    warnings.warn(f"Leaving out {len(seen):,} test rows of {task.name}, which the model was trained on.", stacklevel=3)
    return replace(task, train=task.pool(), test=task.test.take(sorted(set(range(len(task.test))) - set(seen))))


def aggregators_for(
    choices: Mapping[str, str | Aggregator], kind: TaskKind, default: str | Aggregator
) -> dict[str, Aggregator]:
    chosen = {}
    for title, choice in choices.items():
        if isinstance(choice, Aggregator):
            aggregator = choice
        elif choice == "auto":
            aggregator = default if isinstance(default, Aggregator) else resolve(default, kind)
            is_users_own = not type(aggregator).__module__.startswith("batchicl.")
            name = getattr(aggregator, "name", title)
            if title == "auto" and (default == "auto" or (is_users_own and name not in choices)):
                title = name
        elif choice == "frozen":
            aggregator = resolve("auto", kind)
        elif choice in _BASELINES:
            aggregator = _BASELINES[choice]()
        elif (name := import_choice(choice)) in names():
            aggregator = build_named(name)
        else:
            raise ValueError(f"Unknown method {choice!r}. Choose from {[*names(), 'frozen', *_BASELINES]}.")
        if kind.name in aggregator.kinds and (choice != "prompt_calibrated" or kind.has_classes):
            chosen[title] = aggregator
    return chosen


def _remove_label_bias(cell: RunResult) -> RunResult:
    """Removes each label's mean log-probability over the unlabelled test rows, which no other method gets to see."""
    logits = np.log(np.clip(cell.predictions, 1e-300, None))
    return replace(cell, predictions=softmax(logits - logits.mean(0), 1).tolist())
