"""How often the interval of `quality` holds the test accuracy, with the default model and the public calls alone.

python benchmarks/intervals.py TASK_FOLDER...
"""

import argparse
import random
import warnings

import numpy as np
import pandas as pd

from batchicl import AutoBatchICL, analysis
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

POOL, ROUND = 300, 16


def fitted(model, task, pool, rows):
    return model.fit([pool.texts[row] for row in rows], [pool.labels[row] for row in rows], **task.fit_options)


def suggested(model, task, pool, count):
    rows = []
    while len(rows) < count:
        rows += model.suggest(pool.texts, ROUND)
        fitted(model, task, pool, rows)
    return model


def draws(loaded, task, draw, flags):
    """For each way of labelling: the report, and the accuracy on other test rows in each draw."""
    chance = random.Random(draw)
    pool = task.pool().take(chance.sample(range(len(task.pool())), POOL))
    test = task.test.take(chance.sample(range(len(task.test)), flags.rows))
    for way in flags.ways:
        model = loaded.with_aggregator("auto")
        if way == "suggested":
            suggested(model, task, pool, flags.labels)
        else:
            given = pool.first(flags.labels)
            fitted(model, task, given.shuffled_labels(chance) if way == "shuffled" else given, range(flags.labels))
        report = analysis.quality(model, unlabelled=pool.texts[-flags.unlabelled :] if flags.unlabelled else None)
        if way == "shuffled":  # no model can beat always giving the commonest class
            truth = pd.Series(test.labels).value_counts(normalize=True).max()
        else:
            truth = np.mean(model.predict(test.texts) == np.array(test.labels, object))
        low, high = report.interval
        figures = {"estimate": report.accuracy, "truth": truth, "held": low <= truth <= high, "too high": low > truth}
        yield {"task": task.name, "labels": way} | {
            name: 100 * x for name, x in (figures | {"width": high - low}).items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--ways", nargs="+", choices=["random", "suggested", "shuffled"], default=["random"])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--labels", type=int, default=48)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--unlabelled", type=int, default=0)
    parser.add_argument("--output", help="a CSV with a row for each draw")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    loaded, results = AutoBatchICL.from_pretrained(flags.model, progress=False), []
    for draw in range(flags.draws):
        for task in map(TaskData.load, flags.tasks):
            results += draws(loaded, task.in_scope(), draw, flags)
        if flags.output:
            pd.DataFrame(results).to_csv(flags.output, index=False)
        print(f"After {draw + 1} draws of each task:")
        print(pd.DataFrame(results).groupby("labels").mean(numeric_only=True).to_markdown(floatfmt=".1f"), flush=True)


if __name__ == "__main__":
    main()
