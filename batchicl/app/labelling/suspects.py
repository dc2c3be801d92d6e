"""The search for labels that the other examples contradict, by the examples' cross-validated answers."""

import re
from collections import Counter
from collections.abc import Sequence

from batchicl.app.labelling.quality_report import Suspect
from batchicl.data.labels_sheet import name_by_text
from batchicl.prediction.accuracy import FEW_EXAMPLES
from batchicl.prediction.cross_validation import HeldOut, Item
from batchicl.task.spelling import shorten
from batchicl.task.task import Task, text_key

# These constants are rough choices, not tuned.

# A label is suspect if the other examples contradict it with at least this probability.
SUSPECT = 0.8
# To doubt one of a text's several labels, the model must have found that label in this many other examples.
MIN_FOUND = 2
# A span is told from another with the same words by this many words on each side.
CONTEXT_WORDS = 3
# Some scripts have no spaces, so each side is also cut to this many characters.
CONTEXT_CHARACTERS = 30

# An `Item` ends with a class's index, and a span's item begins with its start and end.
Doubt = tuple[Item | None, Item | None]
"""What the user gave, and what is likelier. The first is None for a missing label, and the second for a spare one."""


def find_suspects(task: Task, held: Sequence[HeldOut]) -> list[Suspect]:
    """List the labels in doubt, the strongest doubt first. Examples that the user has confirmed are passed over.

    A class that has few examples, or is often missed, casts no doubt on an example by missing it too.
    """
    names = task.class_array().tolist()
    has_enough_examples = [size >= FEW_EXAMPLES for size in task.sizes().values()]
    usually_found = _find_usually_found(held)
    digests = task.labelled_digests()
    suspects = []
    for answer in held:
        if digests[answer.example] in task.confirmed:
            continue
        doubts = _find_likelier(answer, task.kind.multilabel, has_enough_examples)
        if task.kind.multilabel:
            missed = sorted(answer.wanted - answer.given)
            doubts += [(item, None) for item in missed if answer.scores[item] <= 1 - SUSPECT and item in usually_found]
        suspects += [_describe_doubt(task, names, answer, doubt) for doubt in doubts]
    return sorted(suspects, key=lambda suspect: -suspect.probability)


def _find_usually_found(held: Sequence[HeldOut]) -> set[Item]:
    """Return the labels that the model finds in nearly all the examples that have them, apart from one in doubt."""
    due = Counter(item for answer in held for item in answer.wanted)
    found = Counter(item for answer in held for item in answer.wanted & answer.given)
    return {item for item in due if found[item] >= max(SUSPECT * (due[item] - 1), MIN_FOUND)}


def _find_likelier(answer: HeldOut, multilabel: bool, has_enough_examples: list[bool]) -> list[Doubt]:
    """Return a doubt for each label that the model is sure of, and that the user did not give."""
    doubts: list[Doubt] = []
    for likelier in sorted(item for item in answer.given - answer.wanted if answer.scores[item] >= SUSPECT):
        rivals = [] if multilabel else [item for item in answer.wanted if _overlap(item, likelier)]
        # A span that differs only in its boundaries is no reason for doubt.
        if all(rival[:-1] == likelier[:-1] and has_enough_examples[rival[-1]] for rival in rivals):
            doubts.append((rivals[0] if rivals else None, likelier))
    return doubts


def _describe_doubt(task: Task, names: list[object], answer: HeldOut, doubt: Doubt) -> Suspect:
    given, likelier = doubt
    item = likelier or given
    assert item is not None
    probability = answer.scores[item] if likelier else 1 - answer.scores[item]
    fields = task.texts[answer.example]
    text = " / ".join(fields)
    words = context = None
    if task.kind.has_spans:
        start, end = item[0], item[1]
        words = text[start:end]
        context = _context(text, start, end)
    return Suspect(
        example=answer.example,
        text=text,
        label=names[given[-1]] if given else None,
        likelier=names[likelier[-1]] if likelier else None,
        probability=round(probability, 3),
        place=task.places.get(text_key(fields)) or name_by_text(text),
        words=words,
        context=context,
    )


def _context(text: str, start: int, end: int) -> str | None:
    """Return a span in brackets among its neighbours, or None if the text has its words only once."""
    words = text[start:end]
    if text.count(words) < 2:
        return None
    few_words = re.compile(rf"(?:\s*\S+){{0,{CONTEXT_WORDS}}}")
    # Each side is read outwards from the span, so the text before it is reversed and then turned back.
    before = few_words.findall(text[:start][::-1][:CONTEXT_CHARACTERS])[0][::-1]
    after = few_words.findall(text[end:][:CONTEXT_CHARACTERS])[0]
    return " ".join(f"{before}[{shorten(words)}]{after}".split())


def _overlap(one: Item, other: Item) -> bool:
    """Tell whether two items cover some of the same text. Labels of a whole text always do."""
    return len(one) == 1 or (one[0] < other[1] and other[0] < one[1])
