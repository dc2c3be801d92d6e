"""Ridge regression on some of the latents, with leave-one-out predictions in closed form."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import BROAD, LOWER, Lesson, Seen, States, View, at_cue, averaged


@dataclass(frozen=True)
class Ridge(View):
    """It is linear in the latents, so a query costs the same for any number of examples."""

    name, rank = "ridge", 0
    states: States
    penalty: float = 0.3
    wording_weight: float = 2.0
    """Each label's wording joins the examples, and counts as this many."""

    @classmethod
    def standard(cls) -> list[Self]:
        narrow = at_cue(3, 4), at_cue(5), at_cue(6), at_cue(7, 8), averaged(2, 3, 4), averaged(5, 6, 7)
        # For labels whose wording means nothing, or that are about a text's form rather than its sense.
        plain = [cls(BROAD, wording_weight=1e-3), cls(LOWER, wording_weight=1e-3)]
        return [*map(cls, narrow), cls(BROAD, penalty=3.0), *plain, cls("encoder")]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, lesson: Lesson) -> tuple[tuple[Tensor, Tensor], Tensor]:
        points = torch.cat([lesson.examples.chosen(self.states), lesson.wordings.chosen(self.states)])
        coefficients, left_out = regress(lesson, points @ points.T, self.penalty, self.wording_weight)
        return (points.T @ coefficients, coefficients.sum(0)), left_out

    def score(self, state: tuple[Tensor, Tensor], texts: Seen) -> Tensor:
        slopes, intercepts = state
        return texts.chosen(self.states) @ slopes + intercepts


def regress(lesson: Lesson, kernel: Tensor, penalty: float, wording_weight: float) -> tuple[Tensor, Tensor]:
    """From a kernel over the examples and then the wordings: coefficients, whose sum is the intercept, and scores."""
    truth, weights, classes = lesson.truth, lesson.weights, lesson.classes
    wanted = torch.cat([truth, torch.eye(classes).to(truth)]) - 1 / classes
    row_weights = torch.cat([lesson.balanced * weights.sum(), weights.new_full((classes,), wording_weight)])
    coefficients, left_out = solve(kernel + 1, lesson.gain * wanted, penalty / row_weights)
    return coefficients, left_out[: len(truth)]


def solve(kernel: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Dual coefficients, and each row's prediction from all the others; both [rows, classes]."""
    # Cholesky in float64, because `inv` fails in some MKL builds. MPS has no float64.
    place = torch.device("cpu") if kernel.device.type == "mps" else kernel.device
    system, wanted, diagonal = (tensor.to(place).double() for tensor in (kernel, targets, penalties))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system + diagonal.diag()))
    coefficients = inverse @ wanted
    left_out = wanted - coefficients / inverse.diagonal()[:, None]
    return coefficients.float().to(kernel.device), left_out.float().to(kernel.device)
