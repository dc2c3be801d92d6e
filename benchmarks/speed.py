"""Times `mean` against the Batch-ICL authors' procedure, on the same model, dtype and queries.

python benchmarks/speed.py TASK_FOLDER
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from batchicl import AutoBatchICL
from batchicl.task_data import TaskData


def last_logits(lm, prompts: list[list[int]], layer: int, hook, batch_tokens: int) -> torch.Tensor:
    """Whole prompts through all blocks, as a capable user would run them: sorted, batched, last logits only."""
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    logits = {}
    while order:
        width = len(prompts[order[0]])
        rows, order = order[: max(1, batch_tokens // width)], order[max(1, batch_tokens // width) :]
        ids = torch.tensor([[0] * (width - len(prompts[row])) + prompts[row] for row in rows], device=lm.device)
        mask = torch.tensor([[0] * (width - len(prompts[row])) + [1] * len(prompts[row]) for row in rows]).to(ids)
        with lm.model.layers[layer].register_forward_hook(lambda _, args, hidden, rows=rows: hook(rows, hidden)):
            positions = (mask.cumsum(1) - 1).clamp_min(0)
            output = lm(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=1)
        logits.update(zip(rows, output.logits[:, 0], strict=True))
    return torch.stack([logits[row] for row in range(len(prompts))])


@torch.no_grad()
def authors_procedure(model: AutoBatchICL, prompts: list[dict], batch_tokens: int) -> np.ndarray:
    """N whole 1-shot prompts a query, then the patched zero-shot pass. For one-token labels and Llama-like models."""
    layer, examples = model.state_.layer, len(prompts[0]["one_shot"])
    one_shot = model.tokenizer([text for prompt in prompts for text in prompt["one_shot"]]).input_ids
    zero_shot = model.tokenizer([prompt["zero_shot"] for prompt in prompts]).input_ids
    latents = torch.empty(len(one_shot), 2, model.lm.config.hidden_size, device=model.lm.device)

    def read(rows, hidden):
        latents[rows] = hidden[:, -2:].float()

    def write(rows, hidden):
        hidden[:, -2:] = latents.unflatten(0, (-1, examples))[rows].mean(1)

    last_logits(model.lm, one_shot, layer, read, batch_tokens)
    logits = last_logits(model.lm, zero_shot, layer, write, batch_tokens)
    labels = [model.tokenizer.encode(" " + label, add_special_tokens=False)[0] for label in model.classes_]
    return (logits[:, labels].float() - model.state_.bias).softmax(-1).cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--shots", type=int, default=8, help="examples a class")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-tokens", type=int, default=768)
    flags = parser.parse_args()

    task = TaskData.load(flags.task)
    examples, queries = task.draw(flags.shots, seed=0), task.test.first(flags.rows).texts
    model = AutoBatchICL.from_pretrained(flags.model, "mean", batch_tokens=flags.batch_tokens, progress=False)
    start = time.perf_counter()
    model.fit(examples.texts, examples.labels, **task.fit_options)
    print(f"{model.lm.dtype}, {len(examples)} examples, layer {model.state_.layer}, {model.route} route")
    print(f"fit: {time.perf_counter() - start:.1f} s")

    prompts = [model.prompts(query) for query in queries]
    methods = {
        "batchicl": lambda: model.predict_proba(queries),
        "authors": lambda: authors_procedure(model, prompts, flags.batch_tokens),
    }
    seconds, results = {name: [] for name in methods}, {}
    for _ in range(flags.repeats):
        for name, method in methods.items():
            start = time.perf_counter()
            results[name] = method()
            seconds[name].append((time.perf_counter() - start) / len(queries))
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s a query (from {min(times):.2f} to {max(times):.2f})")
    print(f"speed-up: {statistics.median(seconds['authors']) / statistics.median(seconds['batchicl']):.2f}")
    print(f"largest difference in a probability: {np.abs(results['batchicl'] - results['authors']).max():.4f}")


if __name__ == "__main__":
    main()
