"""Slow, obvious twins: one whole prompt at a time, through the stock model."""

from contextlib import ExitStack

import torch


@torch.no_grad()
def run(lm, ids, written=None, end=None):
    """Log-probabilities [tokens, vocabulary] and block outputs [blocks, tokens, hidden].

    `written` maps a block to states that replace its output just before token `end`, once it has been recorded.
    """
    outputs = []

    def hook(block, args, hidden):
        outputs.append(hidden[0].clone())
        if (values := (written or {}).get(len(outputs) - 1)) is not None:
            hidden[0, :end][-len(values) :] = values

    with ExitStack() as hooks:
        for block in lm.model.layers:
            hooks.enter_context(block.register_forward_hook(hook))
        logits = lm(torch.tensor([ids])).logits[0]
    return logits.log_softmax(-1), torch.stack(outputs)


def label_scores(lm, prompt, labels, written=None):
    """The summed log-probability of each label's tokens after the prompt's."""
    scores = []
    for label in labels:
        log_probabilities, _ = run(lm, prompt + label, written, len(prompt))
        scores.append(sum(log_probabilities[len(prompt) - 1 + i, token] for i, token in enumerate(label)))
    return torch.stack(scores)


def mean_latents(lm, prompts, tokens, epochs=1, end=None):
    """[blocks, tokens, hidden] over the final tokens of each prompt, or of each prompt up to `end`."""
    written = None
    for _ in range(epochs):
        means = torch.stack([run(lm, ids[:end], written)[1][:, -tokens:] for ids in prompts]).mean(0)
        written = dict(enumerate(means))
    return means
