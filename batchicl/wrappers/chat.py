"""A check that an LM was trained on its chat template. Many base models ship one that they never learned."""

import torch

from batchicl.task.template import Template
from batchicl.utils import autocast
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.text.layout import ChatLayout
from batchicl.wrappers.text.tokenizer import TextTokenizer

_QUESTION = ("What is the capital of France? Answer in one sentence.",)
_REPLY = ("The capital of France is", " Paris.")
# An LM that gives the easy reply less than this probability is too weak to be judged, and keeps its template.
_MIN_REPLY_PROBABILITY = 0.01
# An LM that has learned its template ends its turn after the reply with at least this probability.
# Both limits are rough choices, set low so that only a clear failure takes the template away.
_MIN_END_PROBABILITY = 0.001


@torch.no_grad()
@autocast.suspend()
def knows_its_template(backbone: Backbone, tokenizer: TextTokenizer) -> bool:
    """Return whether the LM knows its chat template.

    The answer is False only if the LM can finish an easy reply, but would not end its turn after it.
    """
    layout = ChatLayout("", Template("{text}\n{label}"), tokenizer)
    start = layout.prompt([], _QUESTION) + _REPLY[0]
    asked, replied, closed = tokenizer.encode([start, start + _REPLY[1], start + _REPLY[1] + layout.closing])
    ends = [at for at in range(len(replied), len(closed)) if tokenizer.is_control(closed[at])]
    if not ends or closed[: len(asked)] != asked or len(closed) > backbone.window:
        return True
    tokens = torch.tensor([closed[: ends[0] + 1]], device=backbone.device)
    with backbone.borrowed():
        logits = backbone.forward(tokens, torch.ones_like(tokens)).logits[0, -tokens.shape[1] :].float().cpu()

    def probability_of_token(at: int) -> float:
        return float(logits[at - 1].softmax(0)[closed[at]])

    if probability_of_token(len(asked)) < _MIN_REPLY_PROBABILITY:
        return True
    return probability_of_token(ends[0]) >= _MIN_END_PROBABILITY
