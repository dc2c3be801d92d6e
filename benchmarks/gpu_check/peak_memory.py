"""Measure the peak memory of the stock `lora` config, on a random LM with the shape of the default one.

The steps are those of a file of 10,000 rows of 100 tokens. On the CPU, the LM is tiny and the file is short.
"""

import gc
import io
import json
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from batchicl.train.run import train

# A run on a CUDA GPU fails the check if its tensors ever take more than this.
TARGET_GB = 8
# A file of 10,000 rows has this many in a step. A shorter file with the same steps spares the time of judging it.
ROWS_PER_STEP = 80
ROWS_ON_GPU = 200
ROWS_ON_CPU = 24
# AdamW's state exists only from the second step on.
STEPS = 2
TINY_LM = {"hidden_size": 60, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 4096}

activations = runpy.run_path(str(Path(__file__).parents[1] / "activations.py"))
GB = activations["GB"]


def write_inputs(folder: Path, device: str) -> None:
    """Write the random LM and the file of rows."""
    changes = TINY_LM if device == "cpu" else {}
    activations["default_lm"](torch.bfloat16, **changes).save_pretrained(folder / "lm")
    activations["synthetic"]["model"]("tiny", "float32", torch.device("cpu")).tokenizer.save_pretrained(folder / "lm")
    words = activations["words"]
    count = ROWS_ON_CPU if device == "cpu" else ROWS_ON_GPU
    rows = [{"text": words(activations["WORDS_IN_USUAL_ROW"], row), "label": words(1, row % 2)} for row in range(count)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def run(folder: Path, device: str, dtype: str) -> None:
    """Run the whole command, from measuring the start to saving."""
    settings = {
        "trainer.default_root_dir": folder / dtype,
        "trainer.accelerator": device,
        "trainer.max_epochs": 1,
        "trainer.enable_progress_bar": "false",
        "model.base_model": folder / "lm",
        "model.dtype": dtype,
        "data.file": folder / "rows.jsonl",
        "data.queries": ROWS_PER_STEP,
        "data.episodes": STEPS,
    }
    with redirect_stdout(io.StringIO()):
        train(["--config", "lora", *(f"--{name}={value}" for name, value in settings.items())])


def measure(folder: Path, device: str, dtype: str) -> bool:
    """Print the memory of one run, and say whether it missed the target. Only on CUDA does torch record a peak."""
    if device != "cuda":
        run(folder, device, dtype)
        held = torch.mps.driver_allocated_memory() if device == "mps" else psutil.Process().memory_info().rss
        print(f"lora in {dtype}: {held / GB:.1f} GB held after the run, which may be less than the peak")
        return False
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run(folder, device, dtype)
    peak = torch.cuda.max_memory_allocated() / GB
    reserved = torch.cuda.max_memory_reserved() / GB
    print(f"lora in {dtype}: a peak of {peak:.1f} GB in tensors, and {reserved:.1f} GB reserved; target {TARGET_GB} GB")
    return peak > TARGET_GB


def main(device: str) -> bool:
    """Measure float32, which a T4 and a Mac get, and on CUDA the card's own dtype. Say whether either is too large."""
    with TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), device)
        dtypes = ["float32", "auto"] if device == "cuda" else ["float32"]
        missed = [measure(Path(scratch), device, dtype) for dtype in dtypes]
    return any(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
