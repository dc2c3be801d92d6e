"""One short run of each stock config, on a random model and made-up tasks. Each result must load and predict."""

import io
import json
import logging
import runpy
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml

from batchicl import AutoBatchICL
from batchicl.train.run import train

ROOT = Path(__file__).parents[2]
synthetic = runpy.run_path(str(ROOT / "benchmarks/speed/synthetic.py"))
ROWS = synthetic["task"]("trec").train.first(72)
SPANS = [(f"Pay {n} now", [(4, 6, "sum")]) for n in range(10, 40)]


def write_inputs(folder: Path) -> None:
    model = synthetic["model"]("tiny", "float32", torch.device("cpu"))
    model.lm.save_pretrained(folder / "lm")
    model.tokenizer.save_pretrained(folder / "lm")
    lines = [json.dumps(text | {"label": label}) for text, label in zip(ROWS.texts, ROWS.labels, strict=True)]
    for name, rows in (("seen", lines[:36]), ("unseen", lines[36:])):
        (folder / name).mkdir()
        (folder / name / "task.json").write_text('{"kind": "classification"}')
        (folder / name / "train.jsonl").write_text("\n".join(rows[:30]))
        (folder / name / "test.jsonl").write_text("\n".join(rows[30:]))
    (folder / "spans.jsonl").write_text("\n".join(json.dumps({"text": text, "label": spans}) for text, spans in SPANS))


def overrides(config: Path, folder: Path, device: str) -> dict[str, Any]:
    """The config's LMs and tasks give way to those in the folder, and it gets few episodes."""
    data, episodes = yaml.safe_load(config.read_bytes())["data"].get("init_args", {}), 2 if device == "cpu" else 8
    settings = {"trainer.default_root_dir": str(folder / config.stem), "trainer.accelerator": device}
    settings |= {"trainer.max_epochs": 1, "trainer.enable_progress_bar": False, "model.base_model": str(folder / "lm")}
    settings |= {f"data.{name}": episodes for name in data if name.endswith("episodes") and name != "noisy_episodes"}
    settings["keep"] = "last"  # a random LM has little to teach
    if "synthetic" in data:
        settings |= {"data.synthetic": 2, "model.options": {"layer": 0}}
    elif config.stem == "tagger":
        settings |= {"data.file": str(folder / "spans.jsonl"), "data.cache": str(folder / "latents")}
    elif config.stem in ("lora", "finetune"):  # from the rows of one task
        settings |= {"data.train_tasks": [str(folder / "seen")], "data.episodes": episodes}
        settings |= {"data.cache": str(folder / "latents")} if config.stem == "finetune" else {}
    elif "episodes" in data:
        settings |= {"data.folder": str(folder), "data.train_tasks": ["seen"], "data.validation_tasks": ["unseen"]}
    if "recipes" in data:
        contexts = sorted({recipe.get("context", "parallel") for recipe in data["recipes"]})
        settings["data.recipes"] = [{"context": context, "shots": 2} for context in contexts]
        settings["data.cache"] = str(folder / "latents")
    return settings


def run(config: Path, folder: Path, device: str) -> None:
    settings = overrides(config, folder, device)
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]
    model = AutoBatchICL.from_pretrained(train(["--config", config.stem, *flags]), device=device, progress=False)
    if config.stem == "tagger":
        model.fit(*zip(*SPANS[:6], strict=True)).extract([SPANS[6][0]])
    elif not np.isfinite(model.fit(ROWS.texts[:6], ROWS.labels[:6]).predict_proba(ROWS.texts[6:8])).all():
        raise FloatingPointError("The trained model's probabilities are not numbers.")


def main(device: str) -> bool:
    """Whether any failed. They share a process, because importing takes longer than a run."""
    logging.disable(logging.INFO)
    failed = False
    with TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for config in sorted(ROOT.glob("configs/*.yaml")):
            print(f"{config.stem}: ", end="", flush=True)
            output, start = io.StringIO(), time.monotonic()
            try:
                with redirect_stdout(output), redirect_stderr(output):
                    run(config, Path(scratch), device)
            except (Exception, SystemExit):  # the parser of the flags exits
                failed = True
                print("FAILED", *output.getvalue().splitlines()[-3:], traceback.format_exc(-4), sep="\n")
            else:
                losses = [line for line in output.getvalue().splitlines() if line.startswith("| log loss")]
                print(f"passed, {time.monotonic() - start:.1f} s;", *losses)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
