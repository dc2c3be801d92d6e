"""How well the topics of a file with no labels match its true classes, beside the same clustering of MiniLM's points.

python benchmarks/discovery.py TASK_FOLDER...
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from peers import MINILM, embedded, joined
from sklearn.metrics import adjusted_rand_score

from batchicl import AutoBatchICL, analysis
from batchicl.app.summaries.topics import clusters
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData


def compare(model, task, count):
    """Give the adjusted Rand index of both."""
    rows = Rows.join([task.test, task.train]).first(count)
    members = np.zeros(len(rows))
    for number, topic in enumerate(analysis.summarise(model, rows.texts).unfamiliar):
        members[topic.rows] = number
    peer = clusters.cluster(rows.texts, embedded(*joined(rows.texts), name=MINILM)).members
    return {"batchicl": adjusted_rand_score(rows.labels, members), "MiniLM": adjusted_rand_score(rows.labels, peer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=300)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    table = pd.DataFrame({task.name: compare(model, task, flags.rows) for task in map(TaskData.load, flags.tasks)})
    print((100 * table.assign(mean=table.mean(axis=1))).round(1).to_string())


if __name__ == "__main__":
    main()
