"""A heuristic for the number of examples, from the spectrum of unlabelled latents (Wang and Xia, arXiv 2509.20677)."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.mean import USUAL_DEPTH
from batchicl.lm_model import LMModel
from batchicl.prediction.model import Texts
from batchicl.protocol import Query, Read
from batchicl.studies.baselines import ZeroShot
from batchicl.task.inputs import as_list

# The estimate is the raw count times this. It is the median of knee / raw count over tasks, from benchmarks/shots.py.
SCALE = 0.0022

# The other constants are rough choices, not tuned.
# As printed, the rule needs more examples than dimensions, so it is applied to this many principal components.
DIMENSIONS = 16
# A component whose singular value is under this is taken to be rounding error.
MIN_SINGULAR_VALUE = 1e-4
# The raw count takes this quantile of the eigenvalues as the low end of the spectrum.
QUANTILE = 0.1
# Delta, the eigenvalue that the examples must reach, is this share of the low end of the spectrum.
DELTA_SHARE = 0.1
# The two-stage rule's pilot sample starts with this many texts, and doubles until it suffices.
PILOT_TEXTS = 100
# The ridge term rho is at most this share of the mean eigenvalue.
RIDGE_SHARE = 1e-6
# This multiplies the pilot's margin of error. A test checks on Gaussian data that the bound then holds.
PILOT_CONSTANT = 3
# This multiplies the number of examples that the second stage adds, and the same test covers it.
SECOND_STAGE_CONSTANT = 10


@torch.no_grad()
def spectral_shots(
    model: LMModel, texts: Texts, *, xi: float = 0.1, instruction: str | None = None, template: str | None = None
) -> dict[str, Any]:
    """Estimate how many examples a task needs in all, from the spectrum of unlabelled texts' latents.

    This is a heuristic, for study. `shots_needed` measures the number.

    Args:
        model: The model whose LM reads the texts. It need not be fitted.
        texts: Unlabelled texts of the task. There must be at least 32, and 100 or more are best.
        xi: The probability with which the rule is allowed to fail.
        instruction: A sentence that says what the task is, which the LM reads before each text.
        template: The format of a text and its label in the prompt, in the form that `fit` takes.

    Returns:
        A dict. `raw` is the count that the formula gives, and `estimate` is that count on a calibrated scale.
        `bound` is the count that the paper's two-stage rule gives. If that is None, `reason` says why.

    Example:
        >>> analysis.spectral_shots(model, texts)["estimate"]
    """
    texts = as_list(texts, "texts")
    if not 0 < xi < 1:
        raise ValueError(f"xi must lie between 0 and 1, not {xi}.")
    if len(texts) < 2 * DIMENSIONS:
        raise ValueError(f"The spectral rule needs at least {2 * DIMENSIONS} texts, not {len(texts)}.")
    latents = _zero_shot_latents(model, texts, instruction, template)
    points = reduce_latents(normalize(latents).double().numpy())
    raw = raw_count(points, xi)
    return {"estimate": math.ceil(SCALE * raw), "raw": raw} | two_stage(points, xi)


def _zero_shot_latents(model: LMModel, texts: list[Any], instruction: str | None, template: str | None) -> Tensor:
    """Return the latents [texts, hidden] at the prompt's last token, at the depth that `mean` usually reads."""
    # Only a fit has prompts. Its one example is never shown, and a generation task's prompt lists no labels.
    zero_shot = model.with_aggregator(ZeroShot())
    zero_shot.fit(texts[:1], ["unseen"], instruction=instruction, template=template, kind="generation")
    predictor = zero_shot.predictor_
    layer = max(round(USUAL_DEPTH * predictor.lm.depth) - 1, 0)

    def latents(queries: Sequence[Query]) -> Tensor:
        return predictor.lm.run(queries, context="zero_shot", read=Read((layer,))).latents[:, 0, 0]

    return predictor.collect(latents, texts, "Reading latents", passes=1)


def reduce_latents(latents: np.ndarray) -> np.ndarray:
    """Centre the latents, and project them onto their first principal components."""
    centred = latents - latents.mean(0)
    _, singular_values, directions = np.linalg.svd(centred, full_matrices=False)
    if len(singular_values) < DIMENSIONS or singular_values[DIMENSIONS - 1] < MIN_SINGULAR_VALUE:
        raise ValueError(f"The spectral rule needs more varied texts: these span under {DIMENSIONS} dimensions.")
    return centred @ directions[:DIMENSIONS].T


def spectrum(points: np.ndarray) -> np.ndarray:
    """Return the eigenvalues of the points' uncentred second moment S, smallest first."""
    return np.linalg.eigvalsh(points.T @ points / len(points))


def raw_count(points: np.ndarray, xi: float) -> float:
    """Return `tr(S)^2 log(2 / xi) / (lambda - delta)^2`, where lambda is the low end of the spectrum."""
    eigenvalues = spectrum(points)
    low_end = np.quantile(eigenvalues, QUANTILE)
    delta = DELTA_SHARE * low_end
    return float(eigenvalues.sum() ** 2 * math.log(2 / xi) / (low_end - delta) ** 2)


def two_stage(
    points: np.ndarray,
    xi: float,
    delta_share: float = DELTA_SHARE,
    first_constant: float = PILOT_CONSTANT,
    second_constant: float = SECOND_STAGE_CONSTANT,
) -> dict[str, Any]:
    """Return a `bound` on the examples for which `lambda_min(S + rho I) >= delta` with probability 1 - xi.

    The first stage doubles a pilot sample until it gives a positive lower bound on that least eigenvalue. The second
    stage adds enough examples for the sampling error to be less than the gap between that lower bound and delta.
    """
    for attempt in count():
        pilot_size = PILOT_TEXTS * 2**attempt
        if pilot_size > len(points):
            return {"bound": None, "reason": f"its pilot needs at least {pilot_size:,} texts"}
        eigenvalues = spectrum(points[:pilot_size])
        least = eigenvalues[0]
        largest = eigenvalues[-1]
        trace = eigenvalues.sum()
        effective_rank = trace / largest
        delta = delta_share * least
        rho = min(RIDGE_SHARE * trace / len(eigenvalues), delta / 2)

        # The attempts get xi / 4, xi / 8 and so on, which leaves half of xi for the second stage.
        attempt_risk = xi / 2 ** (attempt + 2)
        deviation = effective_rank * math.log(2 / attempt_risk) / pilot_size
        margin = first_constant * largest * (math.sqrt(deviation) + deviation)
        lower_bound = least + rho - margin
        if lower_bound > 0:
            break

    if lower_bound <= delta:
        return {"bound": None, "reason": "delta is infeasible: it is above the pilot's lower bound"}
    added = second_constant * largest**2 * effective_rank * math.log(4 / xi) / (lower_bound - delta) ** 2
    return {"bound": pilot_size + math.ceil(added), "reason": None, "delta": float(delta), "rho": float(rho)}
