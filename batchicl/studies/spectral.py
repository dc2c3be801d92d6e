"""How many examples, from the spectrum of unlabelled latents (Wang and Xia, arXiv 2509.20677). It is a heuristic."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.mean import USUAL_DEPTH
from batchicl.lm_model import LMModel
from batchicl.prediction.model import Texts
from batchicl.protocol import Query, Read
from batchicl.studies.baselines import ZeroShot
from batchicl.task.inputs import as_list

# As printed, the rule needs more examples than dimensions, so it is applied to this many principal components.
DIMENSIONS = 16
PILOT = 100
QUANTILE = 0.1
# The eigenvalue that is aimed at, as a share of the pilot's.
DELTA_SHARE = 0.1
# The median of knee / raw_count over tasks, from benchmarks/shots.py.
SCALE = 0.0022


@torch.no_grad()
def spectral_shots(
    model: LMModel, texts: Texts, *, xi: float = 0.1, instruction: str | None = None, template: str | None = None
) -> dict[str, Any]:
    """Estimate the number of examples in all, from the spectrum of unlabelled latents.

    Args:
        model: It need not be fitted.
        texts: At least 32, and best 100 or more.
        xi: The chance of failure that is allowed.
        instruction: As in `fit`.
        template: Likewise.

    Returns:
        The calibrated `estimate`; the `raw` one; and the two-stage rule's `bound`, or None with the `reason`.

    Example:
        >>> analysis.spectral_shots(model, texts)["estimate"]
    """
    texts = as_list(texts, "texts")
    if not 0 < xi < 1:
        raise ValueError(f"xi must lie between 0 and 1, not {xi}.")
    if len(texts) < 2 * DIMENSIONS:
        raise ValueError(f"The spectral rule needs at least {2 * DIMENSIONS} texts, not {len(texts)}.")
    wording: dict[str, Any] = {"instruction": instruction, "template": template, "kind": "generation"}
    fit = model.with_aggregator(ZeroShot()).fit(texts[:1], ["unseen"], **wording).predictor_
    read = Read((max(round(USUAL_DEPTH * fit.lm.depth) - 1, 0),))

    def latents(queries: Sequence[Query]) -> Tensor:
        return fit.lm.run(queries, context="zero_shot", read=read).latents[:, 0, 0]

    points = reduce_latents(
        torch.nn.functional.normalize(fit.collect(latents, texts, "Reading latents", 1)).double().numpy()
    )
    raw = raw_count(points, xi)
    return {"estimate": math.ceil(SCALE * raw), "raw": raw} | two_stage(points, xi)


def reduce_latents(latents: np.ndarray) -> np.ndarray:
    centred = latents - latents.mean(0)
    _, lengths, directions = np.linalg.svd(centred, full_matrices=False)
    if len(lengths) < DIMENSIONS or lengths[DIMENSIONS - 1] < 1e-4:
        raise ValueError(f"The spectral rule needs more varied texts: these span under {DIMENSIONS} dimensions.")
    return centred @ directions[:DIMENSIONS].T


def spectrum(points: np.ndarray) -> np.ndarray:
    """The eigenvalues of the uncentred second moment, smallest first."""
    return np.linalg.eigvalsh(points.T @ points / len(points))


def raw_count(points: np.ndarray, xi: float) -> float:
    eigenvalues = spectrum(points)
    low = np.quantile(eigenvalues, QUANTILE)
    return float(eigenvalues.sum() ** 2 * math.log(2 / xi) / (low - DELTA_SHARE * low) ** 2)


def two_stage(
    points: np.ndarray,
    xi: float,
    delta_share: float = DELTA_SHARE,
    first_constant: float = 3,
    second_constant: float = 10,
) -> dict[str, Any]:
    """A `bound` on the examples for which `lambda_min(S + rho I) >= delta` with probability 1 - xi."""
    for attempt in count():
        size = PILOT * 2**attempt
        if size > len(points):
            return {"bound": None, "reason": f"its pilot needs at least {size:,} texts"}
        eigenvalues = spectrum(points[:size])
        norm = eigenvalues[-1]
        trace = eigenvalues.sum()
        delta = delta_share * eigenvalues[0]
        rho = min(1e-6 * trace / len(eigenvalues), delta / 2)
        rank = trace / norm
        t = rank * math.log(2 / (xi / 2 ** (attempt + 2))) / size
        if (lower := eigenvalues[0] + rho - first_constant * norm * (math.sqrt(t) + t)) > 0:
            break
    if lower <= delta:
        return {"bound": None, "reason": "delta is infeasible: it is above the pilot's lower bound"}
    more = second_constant * norm**2 * rank * math.log(4 / xi) / (lower - delta) ** 2
    return {"bound": size + math.ceil(more), "reason": None, "delta": float(delta), "rho": float(rho)}
