"""The effect of each word on a text's answer, measured by leaving the word out (occlusion)."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from batchicl.prediction.predictions import MIN_PROBABILITY
from batchicl.prediction.predictor import Predictor
from batchicl.task.template import Fields

# About this many omissions are tried at most, since each costs a pass. In a longer text, runs of words are left out
# together. It is a rough choice, not tuned.
MAX_OMISSIONS = 32
# An ideograph is a word by itself.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")


class Effect(NamedTuple):
    """An effect tells how much a word, or a run of words, speaks for a label."""

    words: str
    label: Any
    nats: float
    """The label's log-odds fall by this much without the words. Below 0, the words speak against the label."""


class _Omission(NamedTuple):
    """An omission is a range of characters to leave out of one field of a text."""

    field: int
    start: int
    stop: int


def word_effects(predictor: Predictor, text: Fields, chosen: np.ndarray) -> list[Effect]:
    """Return the effect of each word, the strongest first, on whichever of the `chosen` labels it moves most.

    `chosen` is a boolean array [classes]. If it marks no label, the likeliest label is used.
    """
    omissions = _plan_omissions(text)
    if len(omissions) < 2:
        return []
    variants = [text, *(_leave_out(text, omission) for omission in omissions)]
    probabilities = predictor.predict(variants).probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    log_odds = np.log(probabilities / (1 - probabilities))
    columns = np.flatnonzero(chosen) if chosen.any() else probabilities[:1].argmax(1)
    labels = predictor.task.class_array().astype(object)[columns]
    falls_by_omission = (log_odds[0] - log_odds[1:])[:, columns]

    effects = []
    for (field, start, stop), falls in zip(omissions, falls_by_omission, strict=True):
        most_moved = np.abs(falls).argmax()
        effects.append(Effect(text[field][start:stop], labels[most_moved], float(falls[most_moved])))
    return sorted(effects, key=lambda effect: -abs(effect.nats))


def _plan_omissions(text: Fields) -> list[_Omission]:
    """Return an omission for each word, or in a long text, for each run of words."""
    words_by_field = [list(_WORD.finditer(value)) for value in text]
    word_count = sum(map(len, words_by_field))
    run_length = max(1, math.ceil(word_count / MAX_OMISSIONS))
    omissions = []
    for field, words in enumerate(words_by_field):
        for first in range(0, len(words), run_length):
            run = words[first : first + run_length]
            omissions.append(_Omission(field, run[0].start(), run[-1].end()))
    return omissions


def _leave_out(text: Fields, omission: _Omission) -> Fields:
    field, start, stop = omission
    shortened = text[field][:start].rstrip() + text[field][stop:]
    return (*text[:field], shortened.strip(), *text[field + 1 :])
