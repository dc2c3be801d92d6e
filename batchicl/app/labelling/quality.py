"""How good a fitted model is, from its own examples and any unlabelled texts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from batchicl.app.labelling.disagreements import find_disagreements
from batchicl.app.labelling.quality_report import Quality
from batchicl.app.labelling.suspects import find_suspects
from batchicl.app.teaching.student import Student
from batchicl.prediction.accuracy import SelfAssessment
from batchicl.prediction.cross_validation import HeldOut
from batchicl.prediction.model import Model, Texts
from batchicl.task.kinds import LABELLING
from batchicl.task.task import Task
from batchicl.utils.hashing import row_digest


def quality(model: Model, unlabelled: Texts | None = None) -> Quality:
    """Estimate how well a model does on new texts, by refitting it without each tenth of its examples.

    Only a person's examples judge the model. They must be a random sample of real texts, or come from `suggest`.

    Args:
        model: A model that is fitted for labels or spans.
        unlabelled: Real texts, of which 128 are read. They can only lower the estimate. The default is `fit`'s.

    Returns:
        A `Quality`, which prints as a short summary.

    Example:
        >>> print(analysis.quality(model))
    """
    predictor = model.require(*LABELLING, "spans").predictor_
    task = predictor.task
    if not len(task) and isinstance(model, Student):
        raise ValueError(
            "A student has no examples to be judged on. See its agreement_, or score it on labelled rows with "
            "score(texts, labels)."
        )
    assessment = SelfAssessment(predictor)
    estimate = assessment.estimate(None if unlabelled is None else task.read_texts(unlabelled, "unlabelled"))
    held = assessment.held_out
    return Quality(
        **vars(estimate),
        classes=_score_classes(task, held),
        confusions=_count_confusions(task, held),
        suspects=find_suspects(task, held),
        model=predictor.model_name,
        left_out=_count_left_out(task, assessment.folds.near_copies, held, assessment.fair),
        disagreements=find_disagreements(predictor),
    )


def _score_classes(task: Task, held: Sequence[HeldOut]) -> list[dict[str, Any]]:
    """Return each class's precision and recall, for `Quality.classes`."""
    # An answer is a set of items, each of which ends with a class's index.
    right = Counter(item[-1] for answer in held for item in answer.given & answer.wanted)
    given = Counter(item[-1] for answer in held for item in answer.given)
    wanted = Counter(item[-1] for answer in held for item in answer.wanted)
    sizes = list(task.sizes().values())
    return [
        {
            "label": name,
            "examples": sizes[at],
            "precision": _share(right[at], given[at]),
            "recall": _share(right[at], wanted[at]),
            "precision_rows": given[at],
            "recall_rows": wanted[at],
        }
        for at, name in enumerate(task.class_array().tolist())
    ]


def _count_confusions(task: Task, held: Sequence[HeldOut]) -> list[tuple[Any, Any, int]]:
    """Count how often each label was taken for another, for the same text or span. The commonest pair comes first."""
    names = task.class_array().tolist()
    counts = Counter[tuple[Any, Any]]()
    for answer in held:
        for missed in sorted(answer.wanted - answer.given):
            for wrong in sorted(answer.given - answer.wanted):
                if missed[:-1] == wrong[:-1]:
                    counts[names[missed[-1]], names[wrong[-1]]] += 1
    return [(label, taken_for, count) for (label, taken_for), count in counts.most_common()]


def _count_left_out(
    task: Task, near_copies: Sequence[Sequence[int]], held: Sequence[HeldOut], fair: Sequence[HeldOut]
) -> dict[str, int]:
    """Count the examples that the estimate does not rest on, by the reason, for `Quality.left_out`."""
    picked = sum(row_digest(task.texts[each.example]) in task.picked for each in held)
    origins = task.origins
    taught = sum(origin.is_taught for origin in origins)
    distinct = sum(not origins[group[0]].is_taught for group in near_copies)
    counts = {
        "taught": taught,
        "picked": picked,
        "trained": len(held) - len(fair) - picked,
        "copies": len(task) - taught - distinct,
        "alone": distinct - len(held),
    }
    return {reason: count for reason, count in counts.items() if count}


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
