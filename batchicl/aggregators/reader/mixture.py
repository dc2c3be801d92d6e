"""The linear rule that a mixture over unlabelled texts gives, how much it counts, and what a save keeps of it.

The constants were chosen on tuning tasks, by `benchmarks/robustness.py`, except where a comment says otherwise.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.em import MixtureProblem
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.subspaces import Subspaces, parts_of, standardise
from batchicl.task.template import Fields
from batchicl.utils.hashing import text_number

# The rule's scores have this weight against the reader's logits, when each class has `USUAL_EXAMPLES`.
USUAL_WEIGHT = 0.45
USUAL_EXAMPLES = 4
# More examples make the reader better by itself, so the weight falls with this power of their number. Twice the
# examples leave 62% of it.
EXAMPLES_POWER = -0.7
# This replaces the usual weight in a multi-label task. Each label's rule rests on few texts, and a larger weight lost
# on two tuning tasks of three.
MULTILABEL_WEIGHT = 0.25
# With one example a class, or only their names, the reader's bias hides unequal class frequencies, so the weight is
# multiplied by this factor. The factor grows linearly to 1 at two examples a class.
ONE_EXAMPLE_SHARE = 0.12
# With this many distinct texts or fewer, the rule has no weight.
FEWEST_TEXTS = 20
# With this many, it has its whole weight. The weight grows linearly in between, so that no further text makes it jump.
ENOUGH_TEXTS = 80
# At this `evenness` of the class frequencies, the rule has no weight. Two classes reach it at 85 to 15.
UNEVEN = 0.35
# At this evenness, it has its whole weight. Two classes reach it at 58 to 42.
EVEN = 0.95
# Summed logits are overconfident, so a temperature keeps only this fraction of the confidence that the rule adds.
REAL_CONFIDENCE = 0.15
# A rule stores its `sharpness`, an inverse temperature, at these weights, and interpolates between them. The grid is a
# rough choice, which saved rules depend on.
WEIGHT_GRID = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# This many inverse temperatures from 0.01 to 1 are tried, which is 20 for each power of ten. It is a rough choice.
SHARPNESS_STEPS = 41

HeldOutScores = Mapping[int, Tensor]
"""This maps the `text_number` of an example to its scores [classes] from a mixture that knew nothing of its label."""


class MixtureRule(NamedTuple):
    """The rule is linear in a text's standardised features. Saves hold its fields by their position."""

    centre: Tensor  # [width] of the examples
    scale: Tensor  # [width] of the examples
    coef: Tensor  # [width, classes]
    intercepts: Tensor  # [classes]
    sharpness: Tensor
    """For each weight in `WEIGHT_GRID`, this inverse temperature keeps the sum with the reader's logits calibrated."""
    max_weight: Tensor
    """The rule had this weight [1] for the examples and texts that it was fitted on."""

    @classmethod
    def fit(cls, problem: MixtureProblem, subspaces: Subspaces, texts: Features, weight: float) -> "MixtureRule":
        """Fit the rule in the subspaces, and restate it on the features themselves, in a form that a save may hold."""
        in_subspaces = problem.fit_rule()
        coef = torch.cat([basis @ part for basis, part in zip(subspaces.bases, in_subspaces.coef, strict=True)])
        if not problem.multilabel:
            coef = coef - coef.mean(1, keepdim=True)  # what all classes share has no bearing on the answer
        mean = torch.cat(subspaces.means)
        centred = torch.cat(standardise(texts, subspaces.scaler), 1).cpu().double() - mean  # [texts, width]
        coef = _sparsify(coef, centred, int(problem.counts.sum()))
        sharpness = _sharpness_by_weight(problem, centred @ coef + in_subspaces.intercepts)
        # The texts' mean is folded into the intercepts, so that a save does not hold it.
        intercepts = in_subspaces.intercepts - mean @ coef

        centre, scale = subspaces.scaler
        max_weight = torch.tensor([weight])
        return cls(centre, scale, coef.to(centre), intercepts.to(centre), sharpness.to(centre), max_weight.to(centre))

    def scores(self, texts: Features) -> Tensor:
        """Score the classes, as [texts, classes]."""
        return torch.cat(standardise(texts, Scaler(self.centre, self.scale)), 1) @ self.coef + self.intercepts

    def serves(self, texts: Features) -> bool:
        """Tell whether the rule can score such features. A saved rule cannot, if an encoder has since come or gone."""
        width = sum(part[0].numel() for part in parts_of(texts[:1]))
        return width == len(self.coef)

    def weight_beside(self, labelled: LabelledFeatures) -> float:
        """Return the rule's weight beside these examples. Adding examples to a saved model can only lower it."""
        return min(_full_weight(labelled), float(self.max_weight))


@dataclass(frozen=True)
class FittedMixture:
    """This is a head's mixture: the rule, its weight, and the means to judge it fairly on the examples."""

    rule: MixtureRule
    weight: float
    find_held_out: Callable[[], HeldOutScores]
    """This function must not be a closure, so that a fitted model can be pickled."""
    parts: Tensor | None = None
    """If classes were renamed after a save, this mask [classes, the rule's classes] marks what each is made of."""

    @cached_property
    def held_out(self) -> HeldOutScores:
        """The examples' held-out scores take a few more fits, so they are made only for a save or a report."""
        return self.find_held_out()

    def scores(self, texts: Features) -> Tensor:
        """Return the rule's scores [texts, classes]. A merged class scores as the best of its parts."""
        scores = self.rule.scores(texts)
        if self.parts is None:
            return scores
        return scores[:, None].masked_fill(~self.parts, -torch.inf).amax(2)

    def blend(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Add the rule's weighted `scores` to the reader's `logits`, and temper the sum."""
        sharpness = float(np.interp(self.weight, WEIGHT_GRID, self.rule.sharpness.tolist()))
        return sharpness * (logits + self.weight * scores)

    def blend_held_out(self, logits: Tensor, texts: Sequence[Fields]) -> Tensor:
        """Add the mixture to the `logits` [examples, classes] of held-out examples, where it has scores for them."""
        rows = []
        for row, text in zip(logits, texts, strict=True):
            scores = self.held_out.get(text_number(text))
            rows.append(row if scores is None else self.blend(row, scores))
        return torch.stack(rows)

    def as_tensors(self) -> dict[str, Tensor]:
        """Return what a save keeps in place of the unlabelled texts."""
        tensors = {f"mixture.{number}": part for number, part in enumerate(self.rule)}
        if self.parts is not None:
            tensors["parts"] = self.parts
        if self.held_out:
            tensors["held_out.keys"] = torch.tensor([*self.held_out])
            tensors["held_out.scores"] = torch.stack([*self.held_out.values()])
        return tensors

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor], labelled: LabelledFeatures) -> "FittedMixture | None":
        """Restore the result of `as_tensors`. Return None if there is no rule, or if it cannot score these features."""
        parts = [part for name, part in sorted(saved.items()) if name.startswith("mixture.")]
        if not parts:
            return None
        rule = MixtureRule(*parts)
        if not rule.serves(labelled.features):
            return None
        held_out = {}
        if "held_out.keys" in saved:
            present = set(map(text_number, labelled.features.texts))  # nothing may stay of an example that was removed
            pairs = zip(saved["held_out.keys"].tolist(), saved["held_out.scores"], strict=True)
            held_out = {key: scores for key, scores in pairs if key in present}
        return cls(rule, rule.weight_beside(labelled), held_out.copy, saved.get("parts"))


def regrouped(saved: Mapping[str, np.ndarray], parts: np.ndarray) -> dict[str, np.ndarray]:
    """Return a saved mixture for new classes, where the mask `parts` [new, old] marks the classes that each is made of.

    The rule itself stays, since no linear rule would score a class that lies in two places.
    """
    arrays = {name: values for name, values in saved.items() if name.startswith(("mixture.", "held_out."))}
    if not arrays:
        return {}
    arrays["parts"] = parts @ saved["parts"] if "parts" in saved else parts
    if "held_out.scores" in arrays:
        arrays["held_out.scores"] = np.where(parts, arrays["held_out.scores"][:, None], -np.inf).max(2)
    return arrays


def choose_weight(problem: MixtureProblem, labelled: LabelledFeatures) -> float:
    """Decide how much the rule counts against the reader's logits. With 0, it is not worth fitting."""
    distinct_texts = float(problem.counts.sum())
    weight = _full_weight(labelled) * _ramp(distinct_texts, FEWEST_TEXTS, ENOUGH_TEXTS)
    if weight and not labelled.multilabel:
        # Where one class fills the file, the rule would split it to fill the others.
        weight *= _ramp(evenness(problem.estimate_shares()), UNEVEN, EVEN)
    return weight


def evenness(shares: Tensor) -> float:
    """Return 0 if one class has all the texts and 1 for equal shares, by rescaling the effective number of classes."""
    effective_classes = 1 / shares.square().sum()
    return float((effective_classes - 1) / (len(shares) - 1))


def _full_weight(labelled: LabelledFeatures) -> float:
    """Return the weight that these examples leave to the rule, given enough texts in equal shares."""
    truth = labelled.truth
    examples_per_class = max(float(truth.sum()), 1) / truth.shape[1]
    scarcity = (examples_per_class / USUAL_EXAMPLES) ** EXAMPLES_POWER
    if labelled.multilabel:
        return min(MULTILABEL_WEIGHT * scarcity, WEIGHT_GRID[-1])
    share = float(np.interp(examples_per_class, [1, 2], [ONE_EXAMPLE_SHARE, 1]))
    return USUAL_WEIGHT * scarcity * share


def _ramp(value: float, low: float, high: float) -> float:
    """Return 0 up to `low` and 1 from `high` on, with a straight line in between."""
    return float(np.interp(value, [low, high], [0, 1]))


def _sparsify(coef: Tensor, centred: Tensor, kept: int) -> Tensor:
    """Soft-threshold each class's coefficients so that `kept` are left, and restore the spread of the texts' scores.

    The coefficients are a weighted sum of the texts' latents, so thousands of them would show which texts were read.
    What is peculiar to a text lies mostly in the small ones, and on tuning tasks those add no accuracy.
    """
    if kept >= len(coef):
        return coef
    threshold = coef.abs().topk(kept + 1, dim=0).values[-1]
    sparse = coef.sign() * (coef.abs() - threshold).relu()
    spread_before = (centred @ coef).std(0)
    spread_after = (centred @ sparse).std(0).clamp_min(1e-9)
    return sparse * spread_before / spread_after


def _sharpness_by_weight(problem: MixtureProblem, scores: Tensor) -> Tensor:
    """Return an inverse temperature for each weight in `WEIGHT_GRID`, given the rule's `scores` for the texts."""
    if problem.multilabel:
        return 1 / (1 + torch.tensor(WEIGHT_GRID))  # the logits and the scores are both log-odds, so they are averaged
    return torch.stack([_find_sharpness(problem.logits, problem.logits + weight * scores) for weight in WEIGHT_GRID])


def _find_sharpness(before: Tensor, after: Tensor) -> Tensor:
    """Find the inverse temperature at which the logits `after` are only a little surer than the logits `before`."""

    def confidence(logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1).mean()

    candidates = torch.logspace(-2, 0, SHARPNESS_STEPS, dtype=after.dtype)
    reached = [confidence(sharpness * after) for sharpness in candidates]
    wanted = confidence(before).lerp(reached[-1], REAL_CONFIDENCE)
    return after.new_tensor(np.interp(wanted, reached, candidates))
