"""Whether the uncertainty measures and the ranking of mislabelled examples do what they claim.

python benchmarks/trust.py uncertainty TASK_FOLDER...
python benchmarks/trust.py mislabelled TASK_FOLDER...
"""

import argparse
import random
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from batchicl import AutoBatchICL, analysis
from batchicl.data.tasks import TaskData
from batchicl.prediction.predictions import ENTROPIES

ROWS, KEPT = 100, 80


def uncertainty(model: AutoBatchICL, task: TaskData, draw: int) -> Iterator[dict]:
    test = task.test.first(ROWS)
    for shots, flipped in ((2, 0), (4, 0), (16, 0), (64, 0), (16, 0.25)):
        examples = task.draw(shots, draw).mislabelled(flipped, random.Random(draw))
        result = analysis.uncertainty(model.fit(examples.texts, examples.labels, **task.fit_options), test.texts)
        right = 100 * (result["prediction"] == test.labels)
        row = {"case": f"{shots:2} a class, {flipped:.0%} flipped", "accuracy": right.mean()}
        doubts = {name: result[name] for name in ENTROPIES} | {"confidence": -result["confidence"]}
        row |= {f"kept by {name}": right[np.argsort(doubt)[:KEPT]].mean() for name, doubt in doubts.items()}
        yield row | {name: result[name].mean() for name in ENTROPIES}


def mislabelled(model: AutoBatchICL, task: TaskData, draw: int) -> Iterator[dict]:
    clean = task.draw(16, draw)
    examples = clean.mislabelled(0.1, random.Random(draw))
    ranking = analysis.mislabelled_examples(model.fit(examples.texts, examples.labels, **task.fit_options))
    flipped = np.array(clean.labels)[ranking["example"]] != ranking["label"]
    yield {"case": "16 a class, 10% flipped", "AUROC": roc_auc_score(flipped, ranking["doubt"])}


def main() -> None:
    experiments = {"uncertainty": uncertainty, "mislabelled": mislabelled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--draws", type=int, default=3)
    flags = parser.parse_args()
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    table = pd.DataFrame(
        {"task": task.name} | row
        for task in map(TaskData.load, flags.tasks)
        for draw in range(flags.draws)
        for row in experiments[flags.experiment](model, task, draw)
    )
    for keys in (["task", "case"], ["case"]):
        print(table.groupby(keys).mean(numeric_only=True).round(3).to_markdown(), end="\n\n")


if __name__ == "__main__":
    main()
