"""The mechanisms behind the default answers, each with the way to switch it off, or on if it is not a default."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

from batchicl import lm_setup
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader import aggregator, mixture, subspaces, views
from batchicl.options import takes_default_encoder
from batchicl.prediction.passages import PassageSelector
from batchicl.task import unlabelled


@dataclass(frozen=True)
class Mechanism:
    patched: Callable[[], AbstractContextManager] = nullcontext
    """For one that has no option."""
    load_options: dict = field(default_factory=dict)
    fit_options: dict = field(default_factory=dict)
    applies_to: Callable = lambda draw: True
    conditions: tuple[str, ...] = ()
    """Those that it is meant for. By default, all."""
    is_default: bool = True


def has_one_field(draw):
    return len(draw.examples.texts[0]) == 1


def has_encoder(draw):
    return takes_default_encoder(len(draw.examples.classes()), len(draw.examples.texts[0]))


def has_foreign_labels(draw):
    return not set(draw.foreign.labels).isdisjoint(draw.examples.labels)


@contextmanager
def every_copy_counted():
    with ExitStack() as stack:
        stack.enter_context(patch.object(unlabelled, "pattern_of", tuple))
        stack.enter_context(patch.object(subspaces, "count_near_copies_once", lambda _, units: units[:, 0] * 0 + 1))
        yield


def passages_by_words():
    return patch.object(aggregator, "LatentPassageSelector", lambda *arguments: PassageSelector(arguments[-1].texts))


def without_view(view, applies_to=lambda draw: True):
    """The view's scores are 0. The network is not trained again, so this overstates what the view is worth."""
    return Mechanism(partial(patch.object, view, "applies", lambda *_: False), applies_to=applies_to)


MECHANISMS = {
    "shares": Mechanism(partial(patch.object, mixture, "evenness", lambda _: 1.0), applies_to=has_one_field),
    "near copies": Mechanism(every_copy_counted, applies_to=has_one_field),
    "estimated prior": Mechanism(fit_options={"prior": "unlabelled"}, is_default=False),
    "passage networks": Mechanism(passages_by_words),
    "boilerplate rules": Mechanism(load_options={"aggregator": ReaderAggregator(passages=False)}),
    "ordinal rule": Mechanism(fit_options={"label_order": None}, applies_to=lambda draw: draw.task.label_order),
    "encoder": Mechanism(load_options={"encoder": False}, applies_to=has_encoder),
    "multilingual encoder": Mechanism(
        partial(patch.object, lm_setup, "MULTILINGUAL_SHARE", math.inf),
        applies_to=has_foreign_labels,
        conditions=("another language",),
    ),
    "ridge views": without_view(views.RidgeView),
    "centroid view": without_view(views.CentroidView, has_encoder),
    "wording views": without_view(views.LabelSimilarityView),
    "label score views": without_view(views.LabelLogProbView),
    "lexical views": without_view(views.LexicalView),
    "relation views": without_view(views.RelationView, lambda draw: not has_one_field(draw)),
}
