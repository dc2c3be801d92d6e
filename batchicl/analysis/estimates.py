"""How good a fitted model is, from its own examples and any unlabelled texts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.stats import beta

from batchicl.analysis.cross_validation import HeldOut, Item, cross_validate, near_copies
from batchicl.analysis.quality_report import Quality, Suspect
from batchicl.data.labels_sheet import name_by_text
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Model, Texts
from batchicl.prediction.predictor import Predictor
from batchicl.student.student import Student
from batchicl.task.kinds import LABELLING
from batchicl.task.spelling import shorten
from batchicl.task.task import Task, text_key
from batchicl.task.unlabelled import MIN_READ, sample_of, to_read
from batchicl.utils import autocast
from batchicl.utils.hashing import row_digest

LEVEL = 0.9
# The folds share their examples, so their mistakes go together (Bates et al., 2021), and a row counts as this much of
# an independent one. It was chosen on tuning tasks, for the interval's coverage.
ROW_WEIGHT = 0.6
# Each doubling of the labels gains about this share of what the one before gained.
NEXT_GAIN = 0.7
# Labelling may stop once twice the labels would, with 90% confidence, add less than this.
LITTLE_GAIN, Z_90 = 0.02, 1.28
FEW_EXAMPLES, ENOUGH_EXAMPLES = 3, 5
# A label is suspect if the other examples contradict it with at least this probability.
SUSPECT = 0.8
# A span is told from another with the same words by this much on each side. Some scripts have no spaces.
CONTEXT_WORDS, CONTEXT_CHARACTERS = 3, 30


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
        (names[truth[-1]], names[answer[-1]])
        for each in held
        for truth in sorted(each.wanted - each.given)
        for answer in sorted(each.given - each.wanted)
        if truth[:-1] == answer[:-1]
    ]
    gain, most_gain = _gain(held, halved)
    return Quality(
        "accuracy" if task.kind.single_label else "F1",
        accuracy,
        interval,
        len(fair),
        drop > 0,
        classes,
        [(*pair, count) for pair, count in Counter(mistakes).most_common()],
        sorted(_find_suspects(task, held), key=lambda suspect: -suspect.probability),
        [name for name, size in zip(names, sizes, strict=True) if size < FEW_EXAMPLES],
        min(gain, (1 - accuracy) / 2),
        most_gain < LITTLE_GAIN and min(sizes) >= ENOUGH_EXAMPLES,
        fit.lm.engine.about()["model"] if isinstance(fit, LMPredictor) else type(fit).__name__,
        _count_left_out(fit, held, fair),
    )


def _count_left_out(fit: Predictor, held: Sequence[HeldOut], fair: Sequence[HeldOut]) -> dict[str, int]:
    """See `Quality.left_out`."""
    task = fit.task
    picked = sum(row_digest(task.texts[each.example]) in task.picked for each in held)
    distinct = len(task) if len(held) == len(task) else len(near_copies(fit))
    counts = {
        "picked": picked,
        "trained": len(held) - len(fair) - picked,
        "copies": len(task) - distinct,
        "alone": distinct - len(held),
    }
    return {reason: count for reason, count in counts.items() if count}


def _gain(held: Sequence[HeldOut], halved: Sequence[HeldOut]) -> tuple[float, float]:
    """What twice the labels would add, going by what the last doubling did; and an upper bound on that."""
    gain = _f1(held) - _f1(halved)
    with_half = {each.example: _f1([each]) for each in halved}
    differences = np.array([_f1([each]) - with_half.get(each.example, 0.0) for each in held])
    error = np.sqrt(differences @ differences + 1) / max(len(held), 1)  # the 1 keeps a few equal rows from seeming sure
    return max(NEXT_GAIN * gain, 0.0), float(NEXT_GAIN * (max(gain, 0.0) + Z_90 * error))


def _find_suspects(task: Task, held: Sequence[HeldOut]) -> Iterator[Suspect]:
    """A class that has few examples, or is often missed, casts no doubt on an example by missing it too."""
    names = task.class_array().tolist()
    due = Counter(item for each in held for item in each.wanted)
    found = Counter(item for each in held for item in each.wanted & each.given)
    is_known = [size >= FEW_EXAMPLES for size in task.sizes().values()]
    digests = task.labelled_digests()
    for each in held:
        if digests[each.example] in task.confirmed:
            continue
        text = " / ".join(task.texts[each.example])
        place = task.places.get(text_key(task.texts[each.example])) or name_by_text(text)
        pairs: list[tuple[Item | None, Item | None]] = []  # what the user gave, and what is likelier
        for likelier in sorted(item for item in each.given - each.wanted if each.scores[item] >= SUSPECT):
            rivals = [] if task.kind.multilabel else [item for item in each.wanted if _overlap(item, likelier)]
            if all(item[:-1] == likelier[:-1] and is_known[item[-1]] for item in rivals):
                pairs.append((rivals[0] if rivals else None, likelier))
        if task.kind.multilabel:
            doubted = (item for item in each.wanted - each.given if each.scores[item] <= 1 - SUSPECT)
            pairs += [(item, None) for item in sorted(doubted) if found[item] >= max(SUSPECT * (due[item] - 1), 2)]
        for label, other in pairs:
            item = other or label or ()
            yield Suspect(
                each.example,
                text,
                names[label[-1]] if label else None,
                names[other[-1]] if other else None,
                round(each.scores[item] if other else 1 - each.scores[item], 3),
                place,
                text[item[0] : item[1]] if task.kind.has_spans else None,
                _context(text, item[0], item[1]) if task.kind.has_spans else None,
            )


def _context(text: str, start: int, end: int) -> str | None:
    """A span in brackets among its neighbours, if the text has its words more than once."""
    words = text[start:end]
    if text.count(words) < 2:
        return None
    few_words = re.compile(rf"(?:\s*\S+){{0,{CONTEXT_WORDS}}}")
    sides = text[:start][::-1], text[end:]  # each is read outwards from the span
    before, after = (few_words.findall(side[:CONTEXT_CHARACTERS])[0] for side in sides)
    return " ".join(f"{before[::-1]}[{shorten(words)}]{after}".split())


def _overlap(one: Item, other: Item) -> bool:
    """Labels of a whole text always do."""
    return len(one) == 1 or (one[0] < other[1] and other[0] < one[1])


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
