"""Fine-tuning of a sentence encoder on a student's rows, and its export to ONNX."""

import logging
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence

from batchicl.app.teaching.encoder import EncoderModel, encode
from batchicl.app.teaching.regression import TrainingRows
from batchicl.utils import autocast
from batchicl.utils.progress import progress_bar

# These are the usual settings for fine-tuning a small BERT.
EPOCHS = 3
BATCH_TEXTS = 16
LEARNING_RATE = 1e-4
WARM_UP_SHARE = 0.1
MAX_TOKENS = 256
# The head starts at zero, so it needs larger steps.
HEAD_LEARNING_RATE = 5e-3
# The schedule is laid out for at least this many steps, so that its warm-up has more than one.
MIN_SCHEDULE_STEPS = 20


class _Classifier(nn.Module):
    """An encoder with a linear head on the mean of its last states."""

    def __init__(self, body: Any, classes: int) -> None:
        super().__init__()
        self.body = body
        self.coef = nn.Parameter(torch.zeros(body.config.hidden_size, classes))
        self.intercepts = nn.Parameter(torch.zeros(classes))

    def forward(self, ids: Tensor, types: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return logits [texts, classes]. Each argument is [texts, tokens]."""
        states = self.body(input_ids=ids, token_type_ids=types, attention_mask=mask).last_hidden_state
        if mask is None:
            return states.mean(1) @ self.coef + self.intercepts
        means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return means @ self.coef + self.intercepts


@autocast.suspend()
def fine_tuned(body: Any, tokenizer: Tokenizer, rows: TrainingRows, multilabel: bool, progress: bool) -> EncoderModel:
    """Fine-tune `body`, a transformers encoder, on the rows' probabilities, and return it exported.

    Both `body` and `tokenizer` are changed in place. There is no dropout, so a run repeats exactly.
    """
    tokenizer.no_padding()
    tokenizer.enable_truncation(min(MAX_TOKENS, body.config.max_position_embeddings))
    model = _Classifier(body, rows.probabilities.shape[1]).to(body.device).eval().requires_grad_()
    body.get_input_embeddings().requires_grad_(False)  # the rows that moved would list the users' words
    _train(model, encode(rows.texts, tokenizer), rows, multilabel, progress)
    return EncoderModel(_export(model.cpu()), tokenizer)


@torch.enable_grad()
def _train(
    model: _Classifier, tokens: Sequence[Encoding], rows: TrainingRows, multilabel: bool, progress: bool
) -> None:
    """Train the classifier in place. The optimiser's state is freed on return, before the export needs the room."""
    device = model.coef.device
    batches = _plan_batches(tokens)
    groups = [{"params": list(model.body.parameters())}, {"params": [model.coef, model.intercepts]}]
    optimizer = torch.optim.AdamW(groups, fused=device.type in ("cpu", "cuda"))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [LEARNING_RATE, HEAD_LEARNING_RATE], max(len(batches), MIN_SCHEDULE_STEPS), pct_start=WARM_UP_SHARE
    )
    measure_loss: Any = binary_cross_entropy_with_logits if multilabel else cross_entropy
    with progress_bar(len(batches), "Fine-tuning", "step", enabled=progress) as bar:
        for chosen in batches:
            batch = [tokens[row] for row in chosen]
            ids = _pad([text.ids for text in batch], device)
            types = _pad([text.type_ids for text in batch], device)
            mask = _pad([text.attention_mask for text in batch], device)
            targets = torch.tensor(rows.probabilities[chosen], device=device)
            weights = torch.tensor(rows.weights[chosen], device=device)
            losses = measure_loss(model(ids, types, mask), targets, reduction="none").reshape(len(batch), -1)
            (weights[:, None] * losses).mean().backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.update(1)


def _plan_batches(tokens: Sequence[Encoding]) -> list[list[int]]:
    """Return the rows of each training step. A batch has texts of like length, and each epoch shuffles the batches."""
    by_length = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
    batches = [by_length[start : start + BATCH_TEXTS] for start in range(0, len(by_length), BATCH_TEXTS)]
    steps = []
    for epoch in range(EPOCHS):
        steps += random.Random(epoch).sample(batches, len(batches))
    return steps


def _pad(rows: list[list[int]], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def _export(model: _Classifier) -> bytes:
    """Return the classifier as an ONNX graph in int8, for one text of any length."""
    from onnxruntime.quantization import quantize_dynamic

    names = ["ids", "types"]
    example = tuple(torch.zeros(1, 8, dtype=torch.long) for _ in range(2))
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        whole = Path(folder, "float32.onnx")
        small = Path(folder, "int8.onnx")
        axes = {name: {1: "tokens"} for name in names}
        torch.onnx.export(model, example, whole, input_names=names, dynamic_axes=axes, dynamo=False)
        # Without a handler, the quantiser's advice would set up the root logger.
        silence = logging.NullHandler()
        logging.root.addHandler(silence)
        try:
            # The weights get 7 bits, since the sums of a CPU without VNNI can overflow with 8.
            quantize_dynamic(whole, small, per_channel=True, reduce_range=True)
        finally:
            logging.root.removeHandler(silence)
        return small.read_bytes()
