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
from batchicl.auto import AutoBatchICL, learner_of, predictor_of
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.student.student import Texts
from batchicl.task.inputs import listed
from batchicl.task.kinds import LABELLING
from batchicl.task.spelling import shortened
from batchicl.task.unlabelled import MIN_READ, sample_of, to_read
from batchicl.utils import autocast, drawing
from batchicl.utils.extras import require
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import row_digest

LEVEL = 0.9
# The mean confidence on unlabelled texts counts as this many labelled rows. It cannot see wrong labels or a missing
# class, so it is shaded down. Both were chosen on tuning tasks, for the interval's coverage.
CONFIDENCE_ROWS, CONFIDENCE_BIAS = 15, 0.03
# The folds share their examples, so their mistakes go together (Bates et al., 2021), and a row counts as this much of
# an independent one. It was chosen likewise.
ROW_WEIGHT = 0.6
# Each doubling of the labels gains about this share of what the one before gained.
NEXT_GAIN = 0.7
FEW_EXAMPLES, SHOWN = 3, 5
# A label is suspect if the other examples give another one at least this probability.
SUSPECT = 0.8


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
    classes: list[dict[str, Any]]
    """Each one's `label`, `examples`, `precision` and `recall`, over all the examples."""
    confusions: list[tuple[Any, Any, int]]
    """A label, what it was taken for, and how often."""
    suspects: list[Suspect]
    too_few: list[Any]
    """The classes with under three examples. Those with one cannot be judged."""
    gain: float
    """What twice the labels would likely add."""

    def findings(self) -> list[str]:
        source = (
            f"{self.rows} examples by cross-validation"
            + ", and the confidence on unlabelled texts" * self.used_unlabelled
        )
        low, high = (f"{edge:.0%}" for edge in self.interval)
        lines = [f"The {self.measure} is about {self.accuracy:.0%} (90% interval {low} to {high}), from {source}."]
        if not (self.rows or self.used_unlabelled):
            lines = ["No example can judge this model. Label some rows at random, with at least two of a class."]
        elif self.gain >= 0.01:
            lines.append(f"Twice the labels would likely add about {100 * self.gain:.0f} points.")
        else:
            lines.append("Twice the labels would likely add little.")
        if self.confusions:
            lines.append("Confused: " + "; ".join(f"{a!r} as {b!r} ({n})" for a, b, n in self.confusions[:SHOWN]) + ".")
        if self.too_few:
            lines.append(f"Too few examples: {listed(list(map(repr, self.too_few)))}.")
        return lines + [
            f"Check example {number}, {shortened(text, 70)!r}: it is labelled {label!r}, but looks like {likelier!r}."
            for number, text, label, likelier, _ in self.suspects[:SHOWN]
        ]

    def __repr__(self) -> str:
        worst = sorted(self._class_rows(), key=lambda row: (row[3] is None, row[3]))[:12]
        table = tabulate(
            [[shortened(repr(row[0])), *row[1:]] for row in worst],
            list(self.classes[0]),
            floatfmt=".2f",
            missingval="-",
        )
        more = f"\n... and {len(self.classes) - len(worst)} classes with a better recall" * (
            len(self.classes) > len(worst)
        )
        return "\n".join(self.findings()) + f"\n\n{table}{more}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, or as a page with plots, by the ending of the name."""
        check_report(path)
        data = asdict(self) | {"suspects": [each._asdict() for each in self.suspects]}
        content = json.dumps(data, indent=1, ensure_ascii=False) if Path(path).suffix == ".json" else self._page()
        write_whole(Path(path), content.encode())

    def _class_rows(self) -> list[list[Any]]:
        return [list(row.values()) for row in self.classes]

    def _page(self) -> str:
        summary = "".join(f"<p>{html.escape(line)}</p>" for line in self.findings() if not line.startswith("Check"))
        picture = base64.b64encode(drawing.as_png(plots.quality, self.classes, self.confusions)).decode()
        tables = {
            "Classes": (self._class_rows(), list(self.classes[0])),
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


def quality(model: AutoBatchICL, unlabelled: Texts | None = None) -> Quality:
    """Estimate how well a model does on new texts, by refitting it without each tenth of its examples.

    The examples must be a random sample of real texts, or come from `suggest`.

    Args:
        model: A model that is fitted for labels or spans.
        unlabelled: Real texts, of which 128 are read. They narrow the interval. By default, those given to `fit`.

    Returns:
        A `Quality`, which prints as a short summary.

    Example:
        >>> print(analysis.quality(model))
    """
    return quality_of(learner_of(model), predictor_of(model, *LABELLING, "spans"), unlabelled)


@torch.no_grad()
@autocast.suspended()
def quality_of(learner: Learner, fit: LMPredictor, unlabelled: Texts | None = None) -> Quality:
    task, names = fit.task, fit.task.class_array().tolist()
    held, halved = cross_validate(learner, fit)
    unfair = task.picked | learner.training.rows
    fair = [each for each in held if row_digest(task.texts[each.example]) not in unfair]
    confidence = None
    if task.kind.single_label and fit.aggregator.calibrated:
        confidence = fit.unlabelled_confidence if unlabelled is None else _confidence(fit, unlabelled)
    if task.kind.single_label:
        accuracy, interval = estimate(
            sum(each.given == each.wanted for each in fair), len(fair), confidence, ROW_WEIGHT
        )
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
        confidence is not None,
        classes,
        [(*pair, count) for pair, count in Counter(mistake[1:] for mistake in mistakes).most_common()],
        suspects,
        [name for name, size in zip(names, sizes, strict=True) if size < FEW_EXAMPLES],
        min(max(NEXT_GAIN * (_f1(held) - _f1(halved)), 0.0), (1 - accuracy) / 2),
    )


def estimate(
    right: int, rows: int, confidence: float | None = None, row_weight: float = 1.0
) -> tuple[float, tuple[float, float]]:
    """The mean and the interval of a beta posterior. Its prior is Jeffreys', with any `confidence` as more rows."""
    weight, share = (0, 0.0) if confidence is None else (CONFIDENCE_ROWS, max(confidence - CONFIDENCE_BIAS, 0))
    posterior = beta(
        0.5 + row_weight * right + weight * share, 0.5 + row_weight * (rows - right) + weight * (1 - share)
    )
    low, high = posterior.interval(LEVEL)
    return float(posterior.mean()), (float(low), float(high))


def _confidence(fit: LMPredictor, texts: Texts) -> float | None:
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
    return float(np.mean(right / total)), (float(low), float(high))
