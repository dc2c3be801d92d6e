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

# These sizes are rough choices: just enough for every config to run.
ROWS_PER_TASK = 36
TRAINING_ROWS = 30
EPISODES_ON_CPU = 2
EPISODES_ON_GPU = 8
# A trained model is tried with this many examples.
EXAMPLES = 6

ROOT = Path(__file__).parents[2]
synthetic = runpy.run_path(str(ROOT / "benchmarks/speed/synthetic.py"))
ROWS = synthetic["task"]("trec").train.first(2 * ROWS_PER_TASK)
SPANS = [(f"Pay {n} now", [(4, 6, "sum")]) for n in range(10, 40)]


def write_inputs(folder: Path) -> None:
    """Write a random LM, a task folder to train on, another to validate on, and a file of spans."""
    model = synthetic["model"]("tiny", "float32", torch.device("cpu"))
    model.lm.save_pretrained(folder / "lm")
    model.tokenizer.save_pretrained(folder / "lm")
    lines = [json.dumps(text | {"label": label}) for text, label in zip(ROWS.texts, ROWS.labels, strict=True)]
    for name, rows in (("seen", lines[:ROWS_PER_TASK]), ("unseen", lines[ROWS_PER_TASK:])):
        (folder / name).mkdir()
        (folder / name / "task.json").write_text('{"kind": "classification"}')
        (folder / name / "train.jsonl").write_text("\n".join(rows[:TRAINING_ROWS]))
        (folder / name / "test.jsonl").write_text("\n".join(rows[TRAINING_ROWS:]))
    (folder / "spans.jsonl").write_text("\n".join(json.dumps({"text": text, "label": spans}) for text, spans in SPANS))


def overrides(config: Path, folder: Path, device: str) -> dict[str, Any]:
    """Return the settings that give a config few episodes, and the LM and the tasks in `folder` in place of its own."""
    data = yaml.safe_load(config.read_bytes())["data"].get("init_args", {})
    episodes = EPISODES_ON_CPU if device == "cpu" else EPISODES_ON_GPU
    settings = {
        "trainer.default_root_dir": str(folder / config.stem),
        "trainer.accelerator": device,
        "trainer.max_epochs": 1,
        "trainer.enable_progress_bar": False,
        "model.base_model": str(folder / "lm"),
        "keep": "last",  # A random LM has little to teach.
    }
    for name in ("episodes", "synthetic_episodes", "validation_episodes"):
        if name in data:
            settings[f"data.{name}"] = episodes

    if "synthetic" in data:
        settings |= {"data.synthetic": 2, "model.options": {"layer": 0}}
    elif config.stem == "tagger":
        settings["data.file"] = str(folder / "spans.jsonl")
    elif config.stem in ("lora", "finetune"):  # These train on the rows of one task.
        settings |= {"data.train_tasks": [str(folder / "seen")], "data.episodes": episodes}
    elif "episodes" in data:
        settings |= {"data.folder": str(folder), "data.train_tasks": ["seen"], "data.validation_tasks": ["unseen"]}
    if "recipes" in data:
        contexts = sorted({recipe.get("context", "parallel") for recipe in data["recipes"]})
        settings["data.recipes"] = [{"context": context, "shots": 2} for context in contexts]
    if "recipes" in data or config.stem in ("tagger", "finetune"):
        settings["data.cache"] = str(folder / "latents")
    return settings


def run(config: Path, folder: Path, device: str) -> None:
    """Train with a config, and check that the result loads and answers."""
    settings = overrides(config, folder, device)
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]
    trained = train(["--config", config.stem, *flags])
    model = AutoBatchICL.from_pretrained(trained, device=device, progress=False)
    if config.stem == "tagger":
        texts, spans = zip(*SPANS, strict=True)
        model.fit(texts[:EXAMPLES], spans[:EXAMPLES]).extract([texts[EXAMPLES]])
        return
    model.fit(ROWS.texts[:EXAMPLES], ROWS.labels[:EXAMPLES])
    probabilities = model.predict_proba(ROWS.texts[EXAMPLES : EXAMPLES + 2])
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("The trained model's probabilities are not numbers.")


def main(device: str) -> bool:
    """Run every config, and say whether any failed. They share a process, as importing takes longer than a run."""
    logging.disable(logging.INFO)
    failed = False
    with TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for config in sorted(ROOT.glob("configs/*.yaml")):
            print(f"{config.stem}: ", end="", flush=True)
            output = io.StringIO()
            start = time.monotonic()
            try:
                with redirect_stdout(output), redirect_stderr(output):
                    run(config, Path(scratch), device)
            except (Exception, SystemExit):  # The parser of the flags exits on an error.
                failed = True
                print("FAILED", *output.getvalue().splitlines()[-3:], traceback.format_exc(-4), sep="\n")
            else:
                losses = [line for line in output.getvalue().splitlines() if line.startswith("| log loss")]
                print(f"passed, {time.monotonic() - start:.1f} s;", *losses)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
