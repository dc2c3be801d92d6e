"""How good a fitted model is, from its own examples and any unlabelled texts."""

import base64
import html
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import beta
from tabulate import tabulate

from batchicl.analysis import plots
from batchicl.analysis.cross_validation import HeldOut, cross_validate
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Model, Texts
from batchicl.prediction.predictor import Predictor
from batchicl.student.student import Student
from batchicl.task.inputs import format_list
from batchicl.task.kinds import LABELLING
from batchicl.task.spelling import shorten
from batchicl.task.unlabelled import MIN_READ, sample_of, to_read
from batchicl.utils import autocast, drawing
from batchicl.utils.extras import require
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import row_digest

LEVEL = 0.9
# The folds share their examples, so their mistakes go together (Bates et al., 2021), and a row counts as this much of
# an independent one. It was chosen on tuning tasks, for the interval's coverage.
ROW_WEIGHT = 0.6
# Each doubling of the labels gains about this share of what the one before gained.
NEXT_GAIN = 0.7
FEW_EXAMPLES, SHOWN = 3, 5
# It is too early to tell from an interval wider than this, and for a class, from fewer rows than this.
WIDEST, FEW_ROWS = 0.35, 10
# A label is suspect if the other examples give another one at least this probability.
SUSPECT = 0.8
CLASS_TITLES = ["label", "examples", "precision", "recall"]


class Suspect(NamedTuple):
    example: int
    text: str
    label: Any
    likelier: Any
    probability: float


@dataclass(frozen=True, repr=False)
class Quality:
    """What `quality` finds. It prints as a short summary."""

    measure: str
    """It is "accuracy"; or F1, for multi-label tasks and spans."""
    accuracy: float
    """That measure on new texts, as a fraction."""
    interval: tuple[float, float]
    """It holds the true figure about 9 times in 10."""
    rows: int
    """How many examples it rests on. Those that `suggest` picked, or an adapter was trained on, do not count."""
    used_unlabelled: bool
    """Whether the model is less sure of unlabelled texts than of the examples, which has lowered the figures."""
    classes: list[dict[str, Any]]
    """Each one's `label`, `examples`, `precision` and `recall`, over all the examples. Those two are shares of the
    `precision_rows` that were given the label, and of the `recall_rows` that have it."""
    confusions: list[tuple[Any, Any, int]]
    """A label, what it was taken for, and how often."""
    suspects: list[Suspect]
    too_few: list[Any]
    """The classes with under three examples. The only example of a class counts as a mistake."""
    gain: float
    """What twice the labels would likely add."""

    @property
    def is_too_early(self) -> bool:
        return self.interval[1] - self.interval[0] > WIDEST

    def findings(self) -> list[str]:
        low, high = (f"{edge:.0%}" for edge in self.interval)
        source = f"from {self.rows} examples by cross-validation"
        if not self.rows:
            lines = ["No example can judge this model. Label some rows at random, with at least two of a class."]
        elif self.is_too_early:
            lines = [f"It is too early to tell: the {self.measure} is {low} to {high} (90% interval), {source}."]
        else:
            lines = [f"The {self.measure} is about {self.accuracy:.0%} (90% interval {low} to {high}), {source}."]
            gain = f"about {100 * self.gain:.0f} points" if self.gain >= 0.01 else "little"
            lines.append(f"Twice the labels would likely add {gain}.")
        if self.rows < sum(row["examples"] for row in self.classes) and self.measure == "accuracy":
            lines.append("Near copies count once, and picked or trained rows count only in the table.")
        if self.used_unlabelled:
            lines.append("The model is less sure of the unlabelled texts, which lowers these figures.")
        if self.confusions:
            lines.append("Confused: " + "; ".join(f"{a!r} as {b!r} ({n})" for a, b, n in self.confusions[:SHOWN]) + ".")
        if self.too_few:
            lines.append(f"Too few examples: {format_list(list(map(repr, self.too_few)))}.")
        return lines + [
            f"Check example {number}, {shorten(text, 70)!r}: it is labelled {label!r}, but looks like {likelier!r}."
            for number, text, label, likelier, _ in self.suspects[:SHOWN]
        ]

    def __repr__(self) -> str:
        worst = [[shorten(repr(row[0])), *row[1:]] for row in self._class_rows()[:12]]
        table = tabulate(worst, CLASS_TITLES)
        more = (
            f"\n... and {len(self.classes) - len(worst)} classes with a better recall"
            if len(self.classes) > len(worst)
            else ""
        )
        return "\n".join(self.findings()) + f"\n\n{table}{more}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, or as a page with plots, by the ending of the name."""
        check_report(path)
        data = asdict(self) | {"suspects": [each._asdict() for each in self.suspects]}
        content = json.dumps(data, indent=1, ensure_ascii=False) if Path(path).suffix == ".json" else self._page()
        write_whole(Path(path), content.encode())

    def _class_rows(self) -> list[list[Any]]:
        """The worst recall first."""

        def shown(share: float | None, rows: int) -> str:
            counts = f"{round((share or 0) * rows)} of {rows}"
            return f"{counts}, too early to tell" if rows < FEW_ROWS else f"{counts}, {share:.0%}"

        return [
            [row["label"], row["examples"], *(shown(row[name], row[f"{name}_rows"]) for name in CLASS_TITLES[2:])]
            for row in sorted(self.classes, key=lambda row: (row["recall"] is None, row["recall"]))
        ]

    def _page(self) -> str:
        summary = "".join(f"<p>{html.escape(line)}</p>" for line in self.findings() if not line.startswith("Check"))
        picture = base64.b64encode(drawing.as_png(plots.quality, self.classes, self.confusions)).decode()
        tables = {
            "Classes": (self._class_rows(), CLASS_TITLES),
            "Labels to check": (self.suspects, list(Suspect._fields)),
        }
        sections = (
            f"<h2>{title}</h2>{tabulate(*table, 'html', '.2f', missingval='-')}"
            for title, table in tables.items()
            if table[0]
        )
        return (
            '<!doctype html><meta charset="utf-8"><title>Quality</title><style>body{font:16px system-ui,sans-serif;'
            "max-width:62em;margin:2em auto;padding:0 1em}img{max-width:100%}td,th{padding:.2em .8em;text-align:left}"
            f'tr:nth-child(even){{background:#8882}}</style><h1>Quality</h1>{summary}<img alt="Precision and recall by '
            f'class, and the confusions" src="data:image/png;base64,{picture}">{"".join(sections)}'
        )


def check_report(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix not in (".json", ".html") or not Path(path).parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a .json or an .html file, in an existing folder.")
    if Path(path).suffix == ".html":
        require("plots")


@torch.no_grad()
@autocast.suspend()
def quality(model: Model, unlabelled: Texts | None = None) -> Quality:
    """Estimate how well a model does on new texts, by refitting it without each tenth of its examples.

    The examples must be a random sample of real texts, or come from `suggest`.

    Args:
        model: A model that is fitted for labels or spans.
        unlabelled: Real texts, of which 128 are read. They can only lower the estimate. By default, `fit`'s.

    Returns:
        A `Quality`, which prints as a short summary.

    Example:
        >>> print(analysis.quality(model))
    """
    fit = model.require(*LABELLING, "spans").predictor_
    if not len(fit.task) and isinstance(model, Student):
        raise ValueError("A student has no examples to be judged on. See its agreement_, and its teacher's quality.")
    task = fit.task
    names = fit.task.class_array().tolist()
    held, halved = cross_validate(fit)
    unfair = task.picked | fit.trained_rows
    fair = [each for each in held if row_digest(task.texts[each.example]) not in unfair]
    drop = 0.0
    if task.kind.single_label:
        if not isinstance(fit, LMPredictor) or fit.aggregator.calibrated:
            drop = _drop(fair, fit.unlabelled_confidence if unlabelled is None else _confidence(fit, unlabelled))
        right_rows = max(sum(each.given == each.wanted for each in fair) - drop * len(fair), 0)
        accuracy, interval = estimate(right_rows, len(fair), ROW_WEIGHT)
    else:
        accuracy, interval = _f1_with_interval(fair)
    right, given, wanted = (
        Counter(item[-1] for each in held for item in part(each))
        for part in (lambda each: each.given & each.wanted, lambda each: each.given, lambda each: each.wanted)
    )
    sizes = list(task.sizes().values())
    classes = [
        {
            "label": name,
            "examples": sizes[at],
            "precision": _share(right[at], given[at]),
            "recall": _share(right[at], wanted[at]),
            "precision_rows": given[at],
            "recall_rows": wanted[at],
        }
        for at, name in enumerate(names)
    ]
    mistakes = [
        (each, names[truth[-1]], names[answer[-1]])
        for each in held
        for truth in sorted(each.wanted - each.given)
        for answer in sorted(each.given - each.wanted)
        if truth[:-1] == answer[:-1]
    ]
    suspects = [
        Suspect(each.example, " / ".join(task.texts[each.example]), label, likelier, round(each.confidence, 3))
        for each, label, likelier in sorted(mistakes, key=lambda mistake: -mistake[0].confidence)
        if each.confidence >= SUSPECT
    ]
    return Quality(
        "accuracy" if task.kind.single_label else "F1",
        accuracy,
        interval,
        len(fair),
        drop > 0,
        classes,
        [(*pair, count) for pair, count in Counter(mistake[1:] for mistake in mistakes).most_common()],
        suspects,
        [name for name, size in zip(names, sizes, strict=True) if size < FEW_EXAMPLES],
        min(max(NEXT_GAIN * (_f1(held) - _f1(halved)), 0.0), (1 - accuracy) / 2),
    )


def estimate(right: float, rows: int, row_weight: float = 1.0) -> tuple[float, tuple[float, float]]:
    """Jeffreys' interval, and its posterior's mean where that is not above the share that was right."""
    posterior = beta(0.5 + row_weight * right, 0.5 + row_weight * (rows - right))
    seen = right / max(rows, 1)
    low, high = posterior.interval(LEVEL)
    return min(float(posterior.mean()), seen), (min(float(low), seen), float(high))


def _drop(held: Sequence[HeldOut], confidence: float | None) -> float:
    """How much less sure the model is of unlabelled texts than of held-out examples, beyond a standard error."""
    own = [each.confidence for each in held if each.given]
    if confidence is None or len(own) < 2:
        return 0.0
    return max(float(np.mean(own) - np.std(own, ddof=1) / len(own) ** 0.5) - confidence, 0.0)


def _confidence(fit: Predictor, texts: Texts) -> float | None:
    sample = to_read(sample_of(fit.task.read_texts(texts, "unlabelled")), fit.task.texts)
    return float(np.nanmean(fit.predict(sample).confidence)) if len(sample) >= MIN_READ else None


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _counts(held: Sequence[HeldOut]) -> np.ndarray:
    """[rows, 2] The numerator and the denominator of micro-F1, which with one label a text is accuracy."""
    return np.array([(2 * len(each.given & each.wanted), len(each.given) + len(each.wanted)) for each in held]).reshape(
        -1, 2
    )


def _f1(held: Sequence[HeldOut]) -> float:
    right, total = _counts(held).sum(0)
    return float(right / max(total, 1))


def _f1_with_interval(held: Sequence[HeldOut]) -> tuple[float, tuple[float, float]]:
    """By the Bayesian bootstrap over rows, with half a right and half a wrong row added, as in Jeffreys' prior."""
    counts = np.concatenate([_counts(held), [(2, 2), (0, 2)]])
    right, total = (np.random.default_rng(0).dirichlet([ROW_WEIGHT] * len(held) + [0.5] * 2, 2_000) @ counts).T
    low, high = np.quantile(right / total, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return min(float(np.mean(right / total)), _f1(held)), (min(float(low), _f1(held)), float(high))
