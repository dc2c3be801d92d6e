"""A stock config against `fit` on the same first rows of each task, and against plain PEFT.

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


def first_rows(source: Path, rows: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("task.json", "test.jsonl"):
        shutil.copyfile(source / name, folder / name)
    (folder / "train.jsonl").write_bytes(b"".join((source / "train.jsonl").read_bytes().splitlines(True)[:rows]))
    return folder


def plain_peft(task: TaskData, name: str, tests: int, epochs: int) -> float:
    """A classification head and the same adapter, on all the rows, for which none is held out."""
    torch.manual_seed(0)
    classes, tokenizer, dtype = (
        task.train.classes(),
        AutoTokenizer.from_pretrained(name),
        best_dtype(torch.device("cpu")),
    )
    tokenizer.pad_token = tokenizer.eos_token
    options = {"num_labels": len(classes), "pad_token_id": tokenizer.pad_token_id, "dtype": dtype}
    lora = LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(name, **options), lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()

    def batches(rows):
        order = sorted(range(len(rows)), key=lambda row: len(str(rows.texts[row])))
        for part in (rows.take(order[at : at + 8]) for at in range(0, len(rows), 8)):
            inputs = tokenizer(["\n".join(text.values()) for text in part.texts], padding=True, return_tensors="pt")
            yield inputs, torch.tensor([classes.index(label) for label in part.labels])

    def logits(inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return model(**inputs).logits.float()

    steps, optimizer = list(batches(task.train)), torch.optim.AdamW(weights, weight_decay=0.01, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, epochs * len(steps), pct_start=0.1)
    for step in torch.cat([torch.randperm(len(steps)) for _ in range(epochs)]):
        torch.nn.functional.cross_entropy(logits(steps[step][0]), steps[step][1]).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    with torch.no_grad():
        right = [logits(inputs).argmax(1) == targets for inputs, targets in batches(task.test.first(tests))]
    return 100 * float(np.concatenate(right).mean())


def measure(source: Path, flags: argparse.Namespace) -> dict[str, float]:
    root = flags.output / f"{source.name}-{flags.rows}"
    folder, result = first_rows(source, flags.rows, root / "task"), {}
    if flags.config:
        settings = {"data.train_tasks": json.dumps([str(folder)]), "model.base_model": flags.model}
        settings |= {"trainer.default_root_dir": root / flags.config, "trainer.enable_progress_bar": "false"}
        start = time.monotonic()
        model = train(["--config", flags.config, *(f"--{name}={value}" for name, value in settings.items())])
        result |= {"minutes": (time.monotonic() - start) / 60, "peak MB so far": resource.getrusage(0).ru_maxrss / 1024}
        common = {
            "shots": "all",
            "rows": flags.tests,
            "max_new_tokens": 160,
            "output": root / "cells",
            "progress": False,
        }
        runs = {"fit": (flags.model, None), "fit, prior=examples": (flags.model, "examples"), "trained": (model, None)}
        for name, (own, prior) in runs.items():
            if not prior or (flags.prior and TaskData.load(folder).kind.single_label):
                (row,) = evaluate([folder], own, ["auto"], prior=prior, **common).rows
                result[name] = next(row[key] for key in ("accuracy", "micro_f1", "exact_match") if key in row)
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
