"""Baselines in stock transformers, as a capable user would write them: batched, sorted by length, last logits only."""

import copy
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import DynamicCache

from batchicl import AutoBatchICL
from batchicl.wrappers.model.backbone import ACCELERATOR_BATCH_TOKENS, CPU_BATCH_TOKENS
from batchicl.wrappers.text.tokenizer import common_prefix

Ids = list[int]

# The Batch-ICL authors average and patch the latents of this many of a prompt's last tokens.
PATCHED_TOKENS = 2


def _batches(lm, prompts: list[Ids]) -> Iterator[list[int]]:
    """Yield the prompts' indices in batches, longest first, under the token budget that batchicl has by default."""
    budget = CPU_BATCH_TOKENS if lm.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    while order:
        size = max(1, budget // len(prompts[order[0]]))
        yield order[:size]
        order = order[size:]


def _pass(lm, prompts: list[Ids], prefix_cache: DynamicCache | None = None, hook: tuple | None = None) -> Tensor:
    """Return each prompt's last logits. `hook` is a block, with a function of a batch's rows and the block's output."""
    logits = {}
    for rows in _batches(lm, prompts):
        width = len(prompts[rows[0]])
        ids = torch.tensor([prompts[row] + [0] * (width - len(prompts[row])) for row in rows], device=lm.device)
        cache = copy.deepcopy(prefix_cache)
        if cache is not None:
            cache.batch_repeat_interleave(len(rows))
        handle = None
        if hook:
            block, action = hook
            handle = block.register_forward_hook(lambda _, args, hidden, rows=rows, action=action: action(rows, hidden))
        # Padding on the right needs no mask: no real token looks at it.
        hidden = lm.model(input_ids=ids, use_cache=cache is not None, **_cache_argument(lm, cache)).last_hidden_state
        if handle:
            handle.remove()
        ends = [len(prompts[row]) - 1 for row in rows]
        logits.update(zip(rows, lm.lm_head(hidden[range(len(rows)), ends]), strict=True))
    return torch.stack([logits[row] for row in range(len(prompts))])


def _cache_argument(lm, cache: DynamicCache | None) -> dict:
    """Return the cache under the keyword that this model's forward method takes."""
    keyword = "cache" if "cache" in inspect.signature(type(lm).forward).parameters else "past_key_values"
    return {keyword: cache}


def prompting(model: AutoBatchICL, prompt: Callable[[dict], str], samples: list[dict], cached: bool) -> Callable:
    """Return a function that predicts the token after each text's prompt, which is the least that reading labels costs.

    If `cached`, the start that the prompts of all the `samples` share is run only once.
    """
    lm = model.lm
    tokenizer = model.tokenizer
    cache = None
    start = 0
    if cached:
        prefix = common_prefix(tokenizer([prompt(text) for text in samples]).input_ids)
        cache = DynamicCache(config=lm.config)
        start = len(prefix)
        lm.model(input_ids=torch.tensor([prefix], device=lm.device), use_cache=True, **_cache_argument(lm, cache))

    def predict(texts: list[dict]) -> list[int]:
        prompts = tokenizer([prompt(text) for text in texts]).input_ids
        return _pass(lm, [ids[start:] for ids in prompts], cache).argmax(-1).tolist()

    return predict


class Authors:
    """This is Batch-ICL as its authors run it: N whole prompts through all blocks, then a zero-shot pass, uncached."""

    def __init__(self, model: AutoBatchICL) -> None:
        self.model = model
        self.block = model.lm.model.layers[model.state_.layer]

    def predict_proba(self, texts: list[dict]) -> Tensor:
        """Return the classes' probabilities. The labels must differ in their first tokens."""
        zero_shot, means = self._means(texts)
        labels = [self.model.tokenizer.encode(" " + y, add_special_tokens=False)[0] for y in self.model.classes_]
        logits = self._patched(zero_shot, list(map(len, zero_shot)), means)
        return (logits[:, labels].float() - self.model.state_.bias).softmax(-1).cpu()

    def generate(self, texts: list[dict], max_new_tokens: int) -> list[Ids]:
        """Decode greedily, and return each text's new tokens, with the one that stopped it."""
        tokenizer = self.model.tokenizer
        zero_shot, means = self._means(texts)
        answers: list[Ids] = [[] for _ in texts]
        active = list(range(len(texts)))
        for _ in range(max_new_tokens):
            prompts = [zero_shot[row] + answers[row] for row in active]
            logits = self._patched(prompts, [len(zero_shot[row]) for row in active], means[active])
            for row, token in zip(active, logits.argmax(-1).tolist(), strict=True):
                answers[row].append(token)
            ended = {row for row in active if answers[row][-1] == tokenizer.eos_token_id}
            active = [row for row in active if row not in ended and "\n" not in tokenizer.decode(answers[row])]
            if not active:
                break
        return answers

    def _means(self, texts: list[dict]) -> tuple[list[Ids], Tensor]:
        """Return each text's zero-shot prompt, and the mean latents [texts, tokens, hidden] of its 1-shot prompts."""
        prompts = [self.model.prompts(text) for text in texts]
        one_shot = self.model.tokenizer([text for prompt in prompts for text in prompt["one_shot"]]).input_ids
        latents = {}

        def read(rows: list[int], hidden: Tensor) -> None:
            latents.update(
                {row: hidden[i, : len(one_shot[row])][-PATCHED_TOKENS:].clone() for i, row in enumerate(rows)}
            )

        _pass(self.model.lm, one_shot, hook=(self.block, read))
        stacked = torch.stack([latents[row] for row in range(len(one_shot))]).float().unflatten(0, (len(texts), -1))
        return self.model.tokenizer([prompt["zero_shot"] for prompt in prompts]).input_ids, stacked.mean(1)

    def _patched(self, prompts: list[Ids], ends: list[int], means: Tensor) -> Tensor:
        """Return the last logits of prompts whose latents just before `ends` are replaced by `means`."""

        def write(rows: list[int], hidden: Tensor) -> None:
            for index, row in enumerate(rows):
                hidden[index, ends[row] - PATCHED_TOKENS : ends[row]] = means[row]

        return _pass(self.model.lm, prompts, hook=(self.block, write))
