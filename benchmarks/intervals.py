"""How often the interval of `quality` holds the test accuracy, with the default model and the public calls alone.

python benchmarks/intervals.py TASK_FOLDER...

The test rows come from the examples' own split, since a source's test split may be easier or harder. Their noise causes
some misses too, so "held" is printed beside "due", which is what exactly right intervals would score.
"""

import argparse
import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from latent_cache import cached_latents
from scipy.stats import norm

from batchicl import AutoBatchICL, analysis
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

POOL, ROUND = 300, 16
Z_90 = norm.ppf(0.95)


def fitted(model, task, pool, rows, unlabelled=None):
    examples = pool.take(rows)
    return model.fit(examples.texts, examples.labels, unlabelled=unlabelled, **task.fit_options)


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
    taken = {tuple(text.values()) for text in pool.texts}
    others = [row for row, text in enumerate(task.pool().texts) if tuple(text.values()) not in taken]
    test = task.pool().take(chance.sample(others, flags.rows))
    for way in flags.ways:
        model = loaded.with_aggregator("auto")
        if way == "suggested":
            suggested(model, task, pool, flags.labels)
        else:
            given = pool.first(flags.labels)
            given = given.shuffled_labels(chance) if way == "shuffled" else given
            fitted(model, task, given, range(flags.labels), test.texts if way == "with a file" else None)
        report = analysis.quality(model)
        if way == "shuffled":  # no model can beat always giving the commonest class
            truth = pd.Series(test.labels).value_counts(normalize=True).max()
        else:
            truth = np.mean(model.predict(test.texts) == np.array(test.labels, object))
        low, high = report.interval
        figures = {"estimate": report.accuracy, "truth": truth, "held": low <= truth <= high, "too high": low > truth}
        own_error, test_error = (high - low) / 2 / Z_90, np.sqrt(truth * (1 - truth) / len(test))
        figures["due"] = 2 * norm.cdf(Z_90 * own_error / np.hypot(own_error, test_error)) - 1
        yield {"task": task.name, "labels": way} | {
            name: 100 * x for name, x in (figures | {"width": high - low}).items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--ways", nargs="+", choices=["random", "with a file", "suggested", "shuffled"], default=["random"]
    )
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--labels", type=int, default=48)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--cache", type=Path, default=Path("runs/intervals/latents.sqlite"))
    parser.add_argument("--output", help="a CSV with a row for each draw")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    loaded, results = AutoBatchICL.from_pretrained(flags.model, progress=False), []
    for draw in range(flags.draws):
        for task in map(TaskData.load, flags.tasks):
            with cached_latents(flags.cache):
                results += draws(loaded, task.in_scope(), draw, flags)
        if flags.output:
            pd.DataFrame(results).to_csv(flags.output, index=False)
        print(f"After {draw + 1} draws of each task:")
        print(pd.DataFrame(results).groupby("labels").mean(numeric_only=True).to_markdown(floatfmt=".1f"), flush=True)


if __name__ == "__main__":
    main()
