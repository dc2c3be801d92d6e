"""Whether an LM was trained on its chat template. Many base models ship one that they never learned."""

import torch

from batchicl.task.template import Template
from batchicl.utils import autocast
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.text.layout import ChatLayout
from batchicl.wrappers.text.tokenizer import TextTokenizer

_QUESTION = ("What is the capital of France? Answer in one sentence.",)
_REPLY = ("The capital of France is", " Paris.")
_MIN_TO_KNOW, _MIN_TO_END = 0.01, 0.001


@torch.no_grad()
@autocast.suspend()
def knows_its_template(backbone: Backbone, tokenizer: TextTokenizer) -> bool:
    """Whether the LM knows its chat template. False only if it can finish an easy reply but would not end its turn."""
    layout = ChatLayout("", Template("{text}\n{label}"), tokenizer)
    start = layout.prompt([], _QUESTION) + _REPLY[0]
    asked, replied, closed = tokenizer.encode([start, start + _REPLY[1], start + _REPLY[1] + layout.closing])
    ends = [at for at in range(len(replied), len(closed)) if tokenizer.is_control(closed[at])]
    if not ends or closed[: len(asked)] != asked or len(closed) > backbone.window:
        return True
    tokens = torch.tensor([closed[: ends[0] + 1]], device=backbone.device)
    with backbone.borrowed():
        logits = backbone.forward(tokens, torch.ones_like(tokens)).logits[0, -tokens.shape[1] :].float().cpu()
    knows, ends_turn = (float(logits[at - 1].softmax(0)[closed[at]]) for at in (len(asked), ends[0]))
    return knows < _MIN_TO_KNOW or ends_turn >= _MIN_TO_END
