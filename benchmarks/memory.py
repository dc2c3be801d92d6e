"""Peak memory of `mean` as the same queries are repeated more often, each count in a fresh process.

python benchmarks/memory.py TASK_FOLDER
"""

import argparse
import multiprocessing
import resource
import sys
from pathlib import Path

from batchicl import AutoBatchICL
from batchicl.data.tasks import TaskData

DISTINCT_QUERIES = 32


def peak_megabytes(folder: Path, model_name: str, repeats: int) -> float:
    task = TaskData.load(folder)
    examples = task.draw(8, seed=0)
    model = AutoBatchICL.from_pretrained(model_name, "mean", device="cpu", progress=False)
    model.fit(examples.texts, examples.labels, **task.fit_options)
    model.predict(task.test.first(DISTINCT_QUERIES).texts * repeats)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    flags = parser.parse_args()
    for repeats in (1, 16):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_megabytes, (flags.task, flags.model, repeats))
        print(f"{DISTINCT_QUERIES * repeats} queries: {peak:.0f} MB")


if __name__ == "__main__":
    main()
