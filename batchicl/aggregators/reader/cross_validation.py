"""Cross-validation for the reader, which keeps the examples' features and fits only its head again for each fold."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from batchicl.aggregators.holdout import distinct_rows
from batchicl.aggregators.reader.features import Features, Featuriser, LabelledFeatures
from batchicl.aggregators.reader.head import FitHead
from batchicl.aggregators.reader.mixture import FittedMixture
from batchicl.protocol import LM, Examples


class HeadCrossValidator:
    """The reader's `CrossValidator` scores held-out examples with a head that was fitted on the others."""

    def __init__(
        self,
        examples: Examples,
        labelled: LabelledFeatures,
        read_apart: dict[int, Features],
        fit_head: FitHead,
        mixture: FittedMixture | None,
    ) -> None:
        self._row_of = distinct_rows(examples)
        self._labelled = labelled
        self._read_apart = read_apart
        self._fit_head = fit_head
        self._mixture = mixture

    def __call__(self, kept: Sequence[int], held: Sequence[int]) -> tuple[Tensor, float]:
        head, _ = self._fit_head(self._labelled.take(self._rows_to_fit(kept)))
        features = Features.join([self._features_of(example) for example in held])
        logits = head.logits(features)  # [held, classes]
        if self._mixture:
            logits = self._mixture.blend_held_out(logits, features.texts)
        return logits, head.threshold

    def _rows_to_fit(self, kept: Sequence[int]) -> list[int]:
        rows = {self._row_of[example] for example in kept}
        if not self._labelled.multilabel:
            # Copies with contradictory labels may take a class's last example with them, so that one is put back.
            targets = self._labelled.targets.tolist()
            lost_classes = set(targets) - {targets[row] for row in rows}
            rows |= {targets.index(label) for label in lost_classes}
        return sorted(rows)

    def _features_of(self, example: int) -> Features:
        if example in self._read_apart:
            return self._read_apart[example]
        return self._labelled.features[[self._row_of[example]]]


def read_apart_from_copies(
    lm: LM, featuriser: Featuriser, examples: Examples, near_copies: Sequence[Sequence[int]]
) -> dict[int, Features]:
    """Read an example again if the LM had a near copy of it in its context, since that copy gave the label away.

    The result maps the index of each such example to its new features.
    """
    text_ids = examples.text_ids.tolist()
    shown = set(featuriser.shown)
    to_read = []
    for first, *others in near_copies:
        if any(other in shown and text_ids[other] != text_ids[first] for other in others):
            to_read.append(first)
        for other in others:
            text_ids[other] = text_ids[first]  # an example never sees another that has its id
    if not to_read:
        return {}
    merged = replace(examples, text_ids=examples.text_ids.new_tensor(text_ids))
    features = featuriser.of_examples(lm, merged, to_read)
    return {example: features[[row]] for row, example in enumerate(to_read)}
