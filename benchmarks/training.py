"""Compare a stock config with `fit` on the same first rows of each task, and with plain PEFT.

python benchmarks/training.py TASK_FOLDER... --config lora --model HuggingFaceTB/SmolLM2-135M --peft 4
"""

import argparse
import json
import resource
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from batchicl.analysis import evaluate
from batchicl.data.tasks import TaskData
from batchicl.train import train
from batchicl.wrappers.model.loading import best_dtype

# Plain PEFT gets the settings of configs/lora.yaml, and the library's usual rows in a step.
PEFT_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
PEFT_LEARNING_RATE = 5e-4
PEFT_WEIGHT_DECAY = 0.01
PEFT_WARM_UP_SHARE = 0.1
PEFT_GRADIENT_CLIP = 1.0
PEFT_ROWS_PER_STEP = 8
# A generated answer may have this many tokens. It is a rough choice, not tuned.
MAX_NEW_TOKENS = 160


def first_rows(source: Path, rows: int, folder: Path) -> Path:
    """Copy a task folder to `folder`, with only its first training rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("task.json", "test.jsonl"):
        shutil.copyfile(source / name, folder / name)
    lines = (source / "train.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "train.jsonl").write_bytes(b"".join(lines[:rows]))
    return folder


def plain_peft(task: TaskData, name: str, tests: int, epochs: int) -> float:
    """Train a classification head and the same adapter on all rows, with none held out, and return the accuracy."""
    torch.manual_seed(0)
    classes = task.train.classes()
    dtype = best_dtype(torch.device("cpu"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    classifier = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(classes), pad_token_id=tokenizer.pad_token_id, dtype=dtype
    )
    model = get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", **PEFT_LORA))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()

    def batches(rows):
        """Yield the inputs and the targets of batches of rows with similar lengths."""
        order = sorted(range(len(rows)), key=lambda row: len(str(rows.texts[row])))
        for start in range(0, len(rows), PEFT_ROWS_PER_STEP):
            part = rows.take(order[start : start + PEFT_ROWS_PER_STEP])
            inputs = tokenizer(["\n".join(text.values()) for text in part.texts], padding=True, return_tensors="pt")
            yield inputs, torch.tensor([classes.index(label) for label in part.labels])

    def logits(inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return model(**inputs).logits.float()

    steps = list(batches(task.train))
    optimizer = torch.optim.AdamW(weights, weight_decay=PEFT_WEIGHT_DECAY, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEFT_LEARNING_RATE, epochs * len(steps), pct_start=PEFT_WARM_UP_SHARE
    )
    for step in torch.cat([torch.randperm(len(steps)) for _ in range(epochs)]):
        inputs, targets = steps[step]
        torch.nn.functional.cross_entropy(logits(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(weights, PEFT_GRADIENT_CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        right = [logits(inputs).argmax(1) == targets for inputs, targets in batches(task.test.first(tests))]
    return 100 * float(np.concatenate(right).mean())


def measure_config(folder: Path, root: Path, flags: argparse.Namespace) -> dict[str, float]:
    """Train with the stock config on a task folder. Return its costs, and the scores of `fit` and of the result."""
    settings = {
        "data.train_tasks": json.dumps([str(folder)]),
        "model.base_model": flags.model,
        "trainer.default_root_dir": root / flags.config,
        "trainer.enable_progress_bar": "false",
    }
    start = time.monotonic()
    trained = train(["--config", flags.config, *(f"--{name}={value}" for name, value in settings.items())])
    result = {
        "minutes": (time.monotonic() - start) / 60,
        "peak MB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }

    def score(model: str | Path, prior: str | None = None) -> float:
        options = {"shots": "all", "rows": flags.tests, "max_new_tokens": MAX_NEW_TOKENS, "prior": prior}
        (row,) = evaluate([folder], model, ["auto"], output=root / "cells", progress=False, **options).rows
        return next(row[key] for key in ("accuracy", "micro_f1", "exact_match") if key in row)

    result["fit"] = score(flags.model)
    if flags.prior and TaskData.load(folder).kind.single_label:
        result["fit, prior=examples"] = score(flags.model, prior="examples")
    result["trained"] = score(trained)
    return result


def measure(source: Path, flags: argparse.Namespace) -> dict[str, float]:
    """Return a task's column of the table."""
    root = flags.output / f"{source.name}-{flags.rows}"
    folder = first_rows(source, flags.rows, root / "task")
    result = measure_config(folder, root, flags) if flags.config else {}
    if flags.peft:
        start = time.monotonic()
        result["PEFT"] = plain_peft(TaskData.load(folder), flags.model, flags.tests, flags.peft)
        result["PEFT minutes"] = (time.monotonic() - start) / 60
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--config", help="such as lora or finetune")
    parser.add_argument("--peft", type=int, metavar="EPOCHS", help="run plain PEFT for this long")
    parser.add_argument("--prior", action="store_true", help="also fit with the examples' class shares")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--tests", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("runs/training"))
    flags = parser.parse_args()
    table = pd.DataFrame({task.name: measure(task, flags) for task in flags.tasks})
    print(table.assign(mean=table.mean(axis=1)).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
