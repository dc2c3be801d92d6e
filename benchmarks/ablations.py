"""The mechanisms behind the default answers, each with the way to switch it off, or on if it is not a default.

`robustness.py --ablate` measures each one, as the difference that it makes on the draws that it applies to.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch

from batchicl import lm_setup
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader import aggregator, mixture, subspaces, views
from batchicl.options import takes_default_encoder
from batchicl.prediction.passages import PassageSelector
from batchicl.task import unlabelled


def always(draw):
    return True


def has_one_field(draw):
    return len(draw.examples.texts[0]) == 1


def has_several_fields(draw):
    return not has_one_field(draw)


def has_encoder(draw):
    return takes_default_encoder(len(draw.examples.classes()), len(draw.examples.texts[0]))


def has_ordered_classes(draw):
    return bool(draw.task.label_order)


def has_foreign_labels(draw):
    return not set(draw.foreign.labels).isdisjoint(draw.examples.labels)


@dataclass(frozen=True)
class Mechanism:
    """A mechanism is switched by options where it has some, and otherwise by patching the code."""

    patched: Callable[[], AbstractContextManager] = nullcontext
    """This function returns a context within which the mechanism is switched."""
    load_options: dict = field(default_factory=dict)
    """These go to `from_pretrained`."""
    fit_options: dict = field(default_factory=dict)
    """These go to `fit`."""
    applies_to: Callable = always
    """This function tells whether the mechanism can make a difference on a draw of a task."""
    conditions: tuple[str, ...] = ()
    """The mechanism is measured in these conditions, or by default in all."""
    is_default: bool = True
    """If true, the switch turns the mechanism off. Otherwise it turns it on."""


def shares_taken_as_equal():
    """Give the mixture its whole weight, however unequal the classes' shares of the unlabelled texts are."""
    return patch.object(mixture, "evenness", lambda shares: 1.0)


@contextmanager
def every_copy_counted():
    """Let near copies each take a place in the sample of unlabelled texts, and each count in full in the mixture."""
    with (
        patch.object(unlabelled, "pattern_of", tuple),
        patch.object(subspaces, "count_near_copies_once", lambda texts, units: torch.ones_like(units[:, 0])),
    ):
        yield


def passages_by_words():
    """Replace the reader's passage networks by the default selector, which goes by words alone."""

    def selector(lm, featuriser, head, examples):
        return PassageSelector(examples.texts)

    return patch.object(aggregator, "LatentPassageSelector", selector)


def never_multilingual():
    """Keep the default encoder, however many of the texts are in another language."""
    return patch.object(lm_setup, "MULTILINGUAL_SHARE", math.inf)


def without_view(view_class, applies_to=always):
    """Set a kind of view's scores to 0. The network is not trained again, so this overstates what the view is worth."""
    return Mechanism(partial(patch.object, view_class, "applies", lambda view, features: False), applies_to=applies_to)


MECHANISMS = {
    "shares": Mechanism(shares_taken_as_equal, applies_to=has_one_field),
    "near copies": Mechanism(every_copy_counted, applies_to=has_one_field),
    "estimated prior": Mechanism(fit_options={"prior": "unlabelled"}, is_default=False),
    "passage networks": Mechanism(passages_by_words),
    "boilerplate rules": Mechanism(load_options={"aggregator": ReaderAggregator(passages=False)}),
    "ordinal rule": Mechanism(fit_options={"label_order": None}, applies_to=has_ordered_classes),
    "encoder": Mechanism(load_options={"encoder": False}, applies_to=has_encoder),
    "multilingual encoder": Mechanism(
        never_multilingual, applies_to=has_foreign_labels, conditions=("another language",)
    ),
    "ridge views": without_view(views.RidgeView),
    "centroid view": without_view(views.CentroidView, has_encoder),
    "wording views": without_view(views.LabelSimilarityView),
    "label score views": without_view(views.LabelLogProbView),
    "lexical views": without_view(views.LexicalView),
    "relation views": without_view(views.RelationView, has_several_fields),
}
