"""Fine-tunes a sentence encoder on a teacher's probabilities, and exports it."""

import logging
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence

from batchicl.app.teaching.encoder import EncoderModel, encode
from batchicl.task.template import Fields
from batchicl.utils import autocast
from batchicl.utils.progress import progress_bar

# The usual settings for a small BERT. The head starts at zero, so it needs larger steps.
EPOCHS, BATCH_TEXTS, LEARNING_RATE, HEAD_LEARNING_RATE = 3, 16, 1e-4, 5e-3
MAX_TOKENS = 256


class _Classifier(nn.Module):
    def __init__(self, body: Any, classes: int) -> None:
        super().__init__()
        self.body = body
        self.coef = nn.Parameter(torch.zeros(body.config.hidden_size, classes))
        self.intercepts = nn.Parameter(torch.zeros(classes))

    def forward(self, ids: Tensor, types: Tensor, mask: Tensor | None = None) -> Tensor:
        """[texts, tokens] each, to logits [texts, classes]."""
        states = self.body(input_ids=ids, token_type_ids=types, attention_mask=mask).last_hidden_state
        means = states.mean(1) if mask is None else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return means @ self.coef + self.intercepts


@torch.enable_grad()
@autocast.suspend()
def fine_tuned(
    body: Any,
    tokenizer: Tokenizer,
    texts: Sequence[Fields],
    probabilities: np.ndarray,
    multilabel: bool,
    progress: bool,
) -> EncoderModel:
    """It changes `body`, a transformers encoder, and `tokenizer`. There is no dropout, so a run repeats exactly."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(MAX_TOKENS, body.config.max_position_embeddings))
    device = body.device
    tokens = encode(texts, tokenizer)
    model = _Classifier(body, probabilities.shape[1]).to(device).eval().requires_grad_()
    body.get_input_embeddings().requires_grad_(False)  # the rows that moved would list the users' words
    order = sorted(range(len(texts)), key=lambda row: len(tokens[row]))
    batches = [order[start : start + BATCH_TEXTS] for start in range(0, len(order), BATCH_TEXTS)]
    steps = [rows for epoch in range(EPOCHS) for rows in random.Random(epoch).sample(batches, len(batches))]
    optimizer = torch.optim.AdamW([{"params": body.parameters()}, {"params": [model.coef, model.intercepts]}])
    rates = [LEARNING_RATE, HEAD_LEARNING_RATE]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, max(len(steps), 20), pct_start=0.1)
    loss: Any = binary_cross_entropy_with_logits if multilabel else cross_entropy
    with progress_bar(len(steps), "Fine-tuning", "step", enabled=progress) as bar:
        for rows in steps:
            inputs = (
                pad_sequence([torch.tensor(getattr(tokens[row], name)) for row in rows], batch_first=True).to(device)
                for name in ("ids", "type_ids", "attention_mask")
            )
            loss(model(*inputs), torch.tensor(probabilities[rows], dtype=torch.float32, device=device)).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.update(1)
    return EncoderModel(_export(model.cpu()), tokenizer)


def _export(model: _Classifier) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    names = ["ids", "types"]
    example = tuple(torch.zeros(1, 8, dtype=torch.long) for _ in range(2))
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        whole = Path(folder, "float32.onnx")
        small = Path(folder, "int8.onnx")
        axes = {name: {1: "tokens"} for name in names}
        torch.onnx.export(model, example, whole, input_names=names, dynamic_axes=axes, dynamo=False)
        logging.root.addHandler(silence := logging.NullHandler())  # or its advice would set up the root logger
        try:
            # 7 bits, since the sums of a CPU without VNNI can overflow with 8.
            quantize_dynamic(whole, small, per_channel=True, reduce_range=True)
        finally:
            logging.root.removeHandler(silence)
        return small.read_bytes()
