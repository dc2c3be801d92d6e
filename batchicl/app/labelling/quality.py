"""How good a fitted model is, from its own examples and any unlabelled texts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from batchicl.app.labelling.quality_report import Quality, Suspect
from batchicl.app.teaching.student import Student
from batchicl.data.labels_sheet import name_by_text
from batchicl.prediction.accuracy import FEW_EXAMPLES, SelfAssessment
from batchicl.prediction.cross_validation import HeldOut, Item
from batchicl.prediction.model import Model, Texts
from batchicl.task.kinds import LABELLING
from batchicl.task.spelling import shorten
from batchicl.task.task import Task, text_key
from batchicl.utils.hashing import row_digest

# A label is suspect if the other examples contradict it with at least this probability.
SUSPECT = 0.8
# A span is told from another with the same words by this much on each side. Some scripts have no spaces.
CONTEXT_WORDS, CONTEXT_CHARACTERS = 3, 30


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
    assessment = SelfAssessment(fit)
    estimate = assessment.estimate(None if unlabelled is None else task.read_texts(unlabelled, "unlabelled"))
    held = assessment.held_out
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
    return Quality(
        **vars(estimate),
        classes=classes,
        confusions=[(*pair, count) for pair, count in Counter(mistakes).most_common()],
        suspects=sorted(_find_suspects(task, held), key=lambda suspect: -suspect.probability),
        model=fit.model_name,
        left_out=_count_left_out(task, len(assessment.folds.near_copies), held, assessment.fair),
    )


def _count_left_out(task: Task, distinct: int, held: Sequence[HeldOut], fair: Sequence[HeldOut]) -> dict[str, int]:
    """See `Quality.left_out`."""
    picked = sum(row_digest(task.texts[each.example]) in task.picked for each in held)
    counts = {
        "picked": picked,
        "trained": len(held) - len(fair) - picked,
        "copies": len(task) - distinct,
        "alone": distinct - len(held),
    }
    return {reason: count for reason, count in counts.items() if count}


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


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
