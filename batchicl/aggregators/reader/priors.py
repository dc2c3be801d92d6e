"""The classes' shares of real traffic, estimated from the answers on unlabelled texts (Saerens et al., 2002)."""

import math

import torch
from torch import Tensor

STEPS = 100
# Made-up texts, spread evenly over the classes, which keep a share from reaching 0: this share, and this many at least.
EVEN_SHARE, EVEN_TEXTS = 0.1, 2
# In nats, for two classes, and for each e-fold more. The reader's own bias towards a class can pass for a lead of this
# size in its answers. The steps would blow that up, at a cost of up to 20 points, so a smaller lead is mostly ignored.
DOUBT, MORE_DOUBT = 0.8, 0.2


@torch.no_grad()
def estimated_log_prior(logits: Tensor) -> Tensor:
    """[classes] From `logits` [texts, classes] that assume equal shares."""
    texts, classes = logits.shape

    def step(log_prior: Tensor) -> Tensor:
        estimate = ((logits + log_prior).softmax(-1).mean(0) + max(EVEN_SHARE, EVEN_TEXTS / texts) / classes).log()
        return estimate - estimate.mean()

    log_prior = step(torch.zeros_like(logits[0]))
    lead = log_prior.max() * classes / (classes - 1)  # over the mean of the other classes
    evidence = (lead / (DOUBT + MORE_DOUBT * math.log(classes / 2))) ** 6
    for _ in range(STEPS - 1):
        log_prior = step(log_prior)
    return log_prior * evidence / (1 + evidence)
