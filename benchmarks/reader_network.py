"""What the reader's trained networks add to its probes: the same examples, with one network after another switched off.

python benchmarks/reader_network.py TASK_FOLDER... --cache latents.sqlite
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from latent_cache import cached_latents

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

# Each variant is the shipped reader with these options.
VARIANTS = {
    "as shipped": {},
    "without the prefix LM": {"prefix_lm": False},
    "without the gate as well": {"prefix_lm": False, "gate": False},
}


def measure(model, task, shots, draw, rows):
    """Yield each variant's accuracy and log loss, and the share of answers that differ from the shipped reader's."""
    examples, test = task.draw(shots, draw), task.test.first(rows)
    shipped = None
    for name, options in VARIANTS.items():
        variant = model.with_aggregator(ReaderAggregator.from_pretrained(**options))
        variant.fit(examples.texts, examples.labels, **task.fit_options)
        truth = [variant.classes_.tolist().index(label) for label in test.labels]
        probabilities = variant.predict_proba(test.texts)
        answers = probabilities.argmax(1)
        shipped = answers if shipped is None else shipped
        yield {
            "variant": name,
            "task": task.name,
            "accuracy": 100 * np.mean(answers == truth),
            "log loss": -np.log(probabilities[np.arange(len(truth)), truth]).mean(),
            "answers changed (%)": 100 * np.mean(answers != shipped),
        }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--cache", type=Path, default=Path("runs/latents.sqlite"))
    flags = parser.parse_args()
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    results = []
    with cached_latents(flags.cache):
        for task in map(TaskData.load, flags.tasks):
            for draw in range(flags.draws):
                results += measure(model, task, flags.shots, draw, flags.rows)
    table = pd.DataFrame(results)
    print(table.round(3).to_string(index=False))
    print(table.drop(columns="task").groupby("variant", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
