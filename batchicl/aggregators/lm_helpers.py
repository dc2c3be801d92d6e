"""Two small helpers for aggregators that run the LM."""

from torch import Tensor

# The floor keeps a token that the LM rules out from giving infinity minus infinity. Any very low value would do.
MIN_LOG_PROBABILITY = -1e4


def layer_at(share: float, depth: int) -> int:
    """Return the block, counted from 0, whose output lies at this share of an LM's depth."""
    return max(round(share * depth) - 1, 0)


def log_probabilities(scores: Tensor) -> Tensor:
    """Normalise the LM's scores over the candidates, which are the last axis, and keep them finite."""
    return scores.clamp_min(MIN_LOG_PROBABILITY).log_softmax(-1)
