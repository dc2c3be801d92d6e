"""Ridge regression on some of the latents, with leave-one-out predictions in closed form."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import (
    BROAD,
    LOWER,
    ScaledFeatures,
    States,
    SupportSet,
    View,
    at_cue,
    averaged,
)


@dataclass(frozen=True)
class RidgeView(View):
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

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        points = torch.cat([support.examples.chosen(self.states), support.wordings.chosen(self.states)])
        if len(points) > 2 * points.shape[1]:
            wanted, penalties = _problem(support, self.penalty, self.wording_weight)
            coef, loo_scores = solve_narrow(pad(points, (0, 1), value=1.0), wanted, penalties)
            return (coef[:-1], coef[-1]), loo_scores[: len(support.truth)]
        coefficients, loo_scores = regress(support, points @ points.T, self.penalty, self.wording_weight)
        return (points.T @ coefficients, coefficients.sum(0)), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, intercepts = state
        return texts.chosen(self.states) @ coef + intercepts


def regress(support: SupportSet, kernel: Tensor, penalty: float, wording_weight: float) -> tuple[Tensor, Tensor]:
    """From a kernel over the examples and then the wordings: coefficients, whose sum is the intercept, and scores."""
    coefficients, loo_scores = solve(kernel + 1, *_problem(support, penalty, wording_weight))
    return coefficients, loo_scores[: len(support.truth)]


def _problem(support: SupportSet, penalty: float, wording_weight: float) -> tuple[Tensor, Tensor]:
    """Each row's targets, and its penalty."""
    truth, weights, classes = support.truth, support.weights, support.classes
    wanted = torch.cat([truth, torch.eye(classes).to(truth)]) - 1 / classes
    row_weights = torch.cat([support.balanced * weights.sum(), weights.new_full((classes,), wording_weight)])
    return support.gain * wanted, penalty / row_weights


def solve_narrow(points: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """`solve` for the kernel `points @ points.T`, in time linear in the rows. It gives slopes [width, classes]."""
    rows, wanted, diagonal = map(_exact, (points, targets, penalties))
    weighted = rows.T / diagonal
    solved = torch.cholesky_solve(weighted, torch.linalg.cholesky(weighted @ rows + torch.ones_like(rows[0]).diag()))
    coef, leverage = solved @ wanted, (rows * solved.T).sum(1, keepdim=True)
    return coef.float().to(points.device), ((rows @ coef - leverage * wanted) / (1 - leverage)).float().to(
        points.device
    )


def _exact(tensor: Tensor) -> Tensor:
    """For Cholesky in float64, because `inv` fails in some MKL builds. MPS has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def solve(kernel: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Dual coefficients, and each row's prediction from all the others; both [rows, classes]."""
    system, wanted, diagonal = map(_exact, (kernel, targets, penalties))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system + diagonal.diag()))
    coefficients = inverse @ wanted
    loo_scores = wanted - coefficients / inverse.diagonal()[:, None]
    return coefficients.float().to(kernel.device), loo_scores.float().to(kernel.device)
