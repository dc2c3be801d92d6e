"""The error of `summarise`'s shares against that of plain counts, and how often its intervals hold.

python benchmarks/shares.py DATA report     on the reporting tasks, and on simulated models
python benchmarks/shares.py DATA tune       on the tuning tasks

A file has 6 to 20 groups of 200 rows, drawn from a task's recorded rows. The last two groups get no checks.
"""

import argparse
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from recorded import Recorded, record
from scipy.special import softmax
from topic_pools import load_task, make_pool

from batchicl import AutoBatchICL, analysis
from batchicl.data.rows import Rows
from batchicl.prediction.model import Model

# Each is a task, how many of its classes are kept, and the number of one that is left out, so that the LM's features
# are shared with the benchmark of new topics.
POOLS = {
    "report": [
        *((name, 8, None) for name in ("sst2", "subj", "counterfactual", "sst5", "dbpedia")),
        *((name, 8, 0) for name in ("trec", "tweet_emotion", "agnews")),
        ("banking77", 40, None),
    ],
    "tune": [
        *((name, 8, None) for name in ("clickbait", "customer_reviews", "mpqa", "tweet_irony")),
        *((name, 8, 0) for name in ("clinc_domain", "goemotions", "sib_topic", "tweet_sentiment", "tweet_stance")),
    ],
}
POOL_ROWS, GROUP_ROWS, UNCHECKED_GROUPS = 500, 200, 2
CONDITIONS = "even classes", "unequal classes", "errs by group"
# A model counts as biased where its counts are this far from the whole file's shares, summed over the classes.
BIASED = 0.2
# The number of classes and the accuracy of each simulated model.
SIMULATED = (4, 1.0), (8, 0.95), (40, 0.9)


def real_pool(name, classes, draw, flags, load_model):
    """Give the probabilities [rows, classes], and the rows' true classes by number."""
    task = load_task(flags.data, name)
    pool = make_pool(task, draw, [], POOL_ROWS, classes)
    arrays = record(load_model, task, pool.examples, pool.known.texts, flags.cache / f"{name}-shares.npz")
    return arrays["probabilities"], np.searchsorted(pool.examples.classes(), pool.known.labels)


def simulated_pool(classes, accuracy):
    """Its mistakes fall evenly on the other classes, and its confidence is always 0.8."""
    chance = np.random.default_rng(0)
    truth = chance.integers(classes, size=8_000)
    others = (truth + chance.integers(1, classes, len(truth))) % classes
    answers = np.where(chance.random(len(truth)) < accuracy, truth, others)
    return np.where(np.eye(classes, dtype=bool)[answers], 0.8, 0.2 / (classes - 1)), truth


def draw_group(probabilities, truth, shares, condition, chance):
    """Where the model errs by group, each has texts of another hardness and its own bias. In a third of them, 30% of
    one class's answers also go to another class, with the same confidence."""
    classes = probabilities.shape[1]
    shares = shares * np.exp(chance.normal(0, 0.1 if condition == "even classes" else 0.4, classes))
    weights = (shares / np.bincount(truth, minlength=classes).clip(1))[truth]
    if condition == "errs by group":
        weights = weights * np.exp(chance.normal(0, 2) * (1 - probabilities.max(1)))
    rows = chance.choice(len(truth), GROUP_ROWS, p=weights / weights.sum())
    drawn = probabilities[rows]
    if condition == "errs by group":
        drawn = softmax(np.log(drawn + 1e-9) + chance.normal(0, 0.7, classes), 1)
        pair = chance.choice(classes, 2, replace=False)
        is_swapped = (drawn.argmax(1) == pair[0]) & (chance.random(GROUP_ROWS) < chance.choice([0, 0, 0.3]))
        drawn[np.ix_(is_swapped, pair)] = drawn[np.ix_(is_swapped, pair[::-1])]
    return drawn, truth[rows]


def trial(pool, condition, checks, chance):
    classes, groups = pool[0].shape[1], chance.integers(6, 21)
    shares = chance.permutation(np.geomspace(1, 1 if condition == "even classes" else 0.05, classes))
    parts = [draw_group(*pool, shares, condition, chance) for _ in range(groups)]
    probabilities, truth = map(np.concatenate, zip(*parts, strict=True))
    by = np.repeat(np.arange(groups), GROUP_ROWS)
    drawn = chance.choice(GROUP_ROWS * (groups - UNCHECKED_GROUPS), checks, replace=False).tolist()
    texts = [f"row {row}" for row in range(len(by))]
    examples = Rows([f"example {label}" for label in range(classes)], list(range(classes)))
    model = Model(Recorded({"probabilities": probabilities}, texts, examples))
    summary = analysis.summarise(model, texts, by, {row: truth[row] for row in drawn}, period="none")

    wanted = np.eye(classes)[truth].reshape(groups, GROUP_ROWS, classes).mean(1)
    count, share, low, high = (
        summary.shares[title].to_numpy().reshape(groups, classes) for title in ("count", "share", "low", "high")
    )
    is_held = (low - 1e-9 <= wanted) & (wanted <= high + 1e-9)
    steps = np.diff(wanted, axis=0).ravel()
    return {
        "is_biased": abs((count / GROUP_ROWS - wanted).mean(0)).sum() >= BIASED,
        "counts": abs(count / GROUP_ROWS - wanted).mean(),
        "shares": abs(share - wanted).mean(),
        "coverage": is_held.mean(),
        "unchecked": is_held[-UNCHECKED_GROUPS:].mean(),
        "of changes": np.mean((summary.changes["low"] - 1e-9 <= steps) & (steps <= summary.changes["high"] + 1e-9)),
        "width": (high - low).mean(),
    }


def show(table, by):
    means = 100 * table.groupby(by, sort=False)[list(table.loc[:, "counts":])].mean()
    print(means.round(1).assign(ratio=(means["shares"] / means["counts"]).round(2)).to_string(), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("step", choices=list(POOLS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model's answers")
    parser.add_argument("--checks", type=int, default=50)
    parser.add_argument("--trials", type=int, default=20, help="of each condition, for each task")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    flags.cache.mkdir(parents=True, exist_ok=True)
    load_model = cache(lambda: AutoBatchICL.from_pretrained(flags.model, progress=False))
    pools = {name: real_pool(name, *options, flags, load_model) for name, *options in POOLS[flags.step]}
    simulated = {f"{size} classes, {right:.0%} right": simulated_pool(size, right) for size, right in SIMULATED}
    chance = np.random.default_rng(0)
    table = pd.DataFrame(
        {"task": name, "condition": condition} | trial(pool, condition, flags.checks, chance)
        for name, pool in (pools | simulated).items()
        for condition in CONDITIONS
        for _ in range(flags.trials)
    )
    show(table, ["task", "condition"])
    show(table, "task")
    for by in ("condition", "is_biased"):
        show(table[table["task"].isin(pools)], by)


if __name__ == "__main__":
    main()
