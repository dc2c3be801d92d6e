"""The classes' shares of real traffic, estimated from the answers on unlabelled texts (Saerens et al., 2002)."""

import torch
from torch import Tensor

STEPS = 100
# Made-up texts, spread evenly over the classes, which keep a share from reaching 0.
EVEN_SHARE = 0.1
# In nats. The reader's own bias towards a class can pass for a lead of this size, so a smaller one is mostly ignored.
DOUBT = 1.3


@torch.no_grad()
def estimated_log_prior(logits: Tensor) -> Tensor:
    """[classes] From `logits` [texts, classes] that assume equal shares."""
    log_prior = torch.zeros_like(logits[0])
    for _ in range(STEPS):
        log_prior = ((logits + log_prior).softmax(-1).mean(0) + EVEN_SHARE / logits.shape[1]).log()
    log_prior = log_prior - log_prior.mean()
    lead = log_prior.max() * len(log_prior) / (len(log_prior) - 1)  # over the mean of the other classes
    evidence = (lead / DOUBT) ** 6
    return log_prior * evidence / (1 + evidence)
