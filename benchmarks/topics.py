"""How often `summarise` reports a new topic, and how often it reports one that is not there.

python benchmarks/topics.py DATA report     on the reporting tasks
python benchmarks/topics.py DATA tune       the same on the tuning tasks
python benchmarks/topics.py DATA fit        the weights of `novelty.APART_*`, from the tuning tasks

A new topic is a tenth of the later file. It counts as reported if 70% of the reported rows are truly of it.
"""

import argparse
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from recorded import Recorded, record
from sklearn.linear_model import LogisticRegression
from topic_pools import KNOWN_ROWS, load_task, make_pool

from batchicl import AutoBatchICL, analysis
from batchicl.app.summaries.topics import new_topics, novelty
from batchicl.app.summaries.topics.branches import Branches
from batchicl.app.summaries.topics.topic_sample import SampledRow
from batchicl.prediction.model import Model

# Each pool is a task, the number of its left-out class or "all" to keep them all, and two tasks of foreign rows.
TUNING = """
atis 0 clickbait clinc_domain; clickbait all snips customer_reviews; clinc_domain 0 clickbait mpqa;
clinc_domain 1 customer_reviews stackoverflow; customer_reviews all clinc_domain clickbait;
goemotions 0 snips customer_reviews; goemotions 1 clickbait stackoverflow; mpqa all snips stackoverflow;
sib_topic 0 customer_reviews snips; sib_topic 1 clinc_domain goemotions; snips 0 stackoverflow clickbait;
snips 1 goemotions cola; stackoverflow 0 clinc_domain cola; stackoverflow 1 snips goemotions;
tweet_irony all atis sib_topic; tweet_sentiment 0 stackoverflow clinc_domain; tweet_stance 0 customer_reviews atis
"""
REPORTING = """
trec 0 banking77 sst2; trec 1 tweet_emotion subj; trec 2 dbpedia counterfactual; trec 3 agnews banking77;
trec 4 sst2 tweet_emotion; tweet_emotion 0 banking77 trec; tweet_emotion 1 subj dbpedia;
tweet_emotion 2 agnews counterfactual; tweet_emotion 3 trec sst2; agnews 0 banking77 sst2; agnews 1 trec tweet_emotion;
agnews 2 subj counterfactual; agnews 3 dbpedia banking77; sst2 all trec banking77; subj all banking77 tweet_emotion;
counterfactual all trec dbpedia; dbpedia all tweet_emotion banking77; banking77 all sst2 trec
"""
PURITY, CHECKS, FLOOD = 0.7, 50, 30
# So many of the checks say that a usual row has no class.
STRAY_CHECKS = 2


class Trials:
    """Draws files from one pool. Rows are numbers: the known ones, then the left-out class's, then the foreign ones."""

    def __init__(self, spec, flags, load_model):
        name, draw, *others = spec.split()
        task, *others = (load_task(flags.data, each) for each in (name, *others))
        keeps_all = draw == "all"
        pool = make_pool(task, None if keeps_all else int(draw), others, KNOWN_ROWS // (1 + keeps_all))
        parts = [pool.known.texts, pool.new.texts, *pool.foreign.values()]
        texts = [text for part in parts for text in part]
        self.arrays = record(load_model, task, pool.examples, texts, flags.cache / f"{name}-{draw}.npz")
        used = {key: value for key, value in self.arrays.items() if flags.encoder or key != "embeddings"}
        self.model = Model(Recorded(used, texts, pool.examples))
        self.texts = np.array(texts, object)
        self.name, self.labels, self.size = name, np.array(pool.known.labels, object), flags.rows
        self.known, self.new, *self.foreign = np.split(np.arange(len(texts)), np.cumsum(list(map(len, parts[:-1]))))
        self.chance = np.random.default_rng(0)

    def mixed(self, known, new):
        """Replace a tenth of the rows."""
        count = min(len(known) // 10, len(new))
        return np.append(known[: 9 * count], self.chance.choice(new, count, replace=False))

    def cases(self, turn):
        """Yield each case's name, its files and its number of checks."""
        known = self.chance.permutation(self.known)
        size = min(self.size, len(known) // 2)
        alone, earlier, later = known[: self.size], known[:size], known[size : 2 * size]
        foreign = self.foreign[turn % len(self.foreign)]
        yield "another task, one file", [self.mixed(alone, foreign)], 0
        yield "another task, two files", [earlier, self.mixed(later, foreign)], 0
        yield "copies of a foreign text", [np.append(known[:200], [self.chance.choice(foreign)] * FLOOD)], 0
        if len(self.new):
            yield "left-out class, one file", [self.mixed(alone, self.new)], 0
            yield "left-out class, two files", [earlier, self.mixed(later, self.new)], 0
            yield "left-out class, two files, checks", [earlier, self.mixed(later, self.new)], CHECKS
        yield "false: one file", [alone], 0
        yield "false: two files", [earlier, later], 0
        yield "false: two files, stray checks", [earlier, later], CHECKS
        yield "false: a class grows", self.with_growth(np.append(earlier, later)), 0
        yield "false: a new part of a class", self.with_new_part(earlier, later), 0
        yield "false: copies of a usual text", [np.append(known[:200], [known[0]] * FLOOD)], 0

    def with_growth(self, rows):
        """One class is about ten points more common in the later file."""
        is_own = self.labels[rows] == self.labels[rows[0]]
        own, others = rows[is_own], rows[~is_own]
        gain = min(len(rows) // 20, len(own) // 2)
        (own_before, own_after), (before, after) = (
            np.split(part, [(len(part) + change) // 2]) for part, change in ((own, -gain), (others, gain))
        )
        return [np.append(own_before, before), np.append(own_after, after)]

    def with_new_part(self, earlier, later):
        """The rows of one class that are nearest to one of them are all in the later file."""
        own = self.known[self.labels == self.labels[earlier[0]]]
        embeddings = self.arrays["embeddings"]
        part = own[np.argsort(-embeddings[own] @ embeddings[earlier[0]])[: min(len(later) // 10, len(own) // 3)]]
        return [np.setdiff1d(earlier, part), np.union1d(later, part)]

    def run(self, files, checks):
        rows = np.concatenate(files)
        is_new = rows >= len(self.known)
        by = np.repeat(np.arange(len(files)), list(map(len, files)))
        drawn = self.chance.choice(np.flatnonzero(by == by[-1]), checks, replace=False).tolist()
        checked = {row: None if is_new[row] else self.labels[rows[row]] for row in drawn}
        checked |= dict.fromkeys(drawn[:STRAY_CHECKS])
        topics = analysis.summarise(self.model, self.texts[rows], by, checked).unfamiliar
        found = [row for topic in topics for row in topic.rows]
        if not (found and is_new.any() and is_new[found].mean() >= PURITY):
            return {"reported": bool(found) and not is_new.any(), "any": bool(found)}
        figures = {"purity": is_new[found].mean(), "recall": is_new[found].sum() / is_new.sum()}
        return {"reported": True, "any": True, "one topic": len(topics) == 1} | figures

    def labelled_signals(self, turn):
        """Give the signals of the branch that best matches some foreign rows, and of branches of usual rows."""
        known = self.chance.permutation(self.known)[: (100, 300, 500, 1_000)[turn // 2 % 4]]
        for rows in (known, self.mixed(known, self.foreign[turn % len(self.foreign)])):
            predictor = self.model.predictor_
            drawn = map(SampledRow, rows.tolist(), predictor.task.read_texts(self.texts[rows]))
            sample = new_topics.make_sample(predictor, drawn).without_near_copies()[0]
            texts = sample.texts
            points, readings, _ = new_topics.read_sample(predictor, texts, predictor.predict(texts, points=True))
            branches = Branches.grow(points, sample.copies.sum(1), novelty.FEWEST_TEXTS, new_topics.LARGEST_SHARE)
            signals, purity = readings.signals(branches), branches.mean(sample.rows >= len(self.known))
            best = np.argmax(purity**2 * branches.sizes)
            yield from ((signal, False) for signal in signals[purity < 0.2])
            yield from [(signals[best], True)] * int(purity[best] >= PURITY)


def fit_weights(pools, turns):
    """The intercept is left to be set for the rate of false alarms."""
    pairs = [pair for pool in pools for turn in range(turns) for pair in pool.labelled_signals(turn)]
    signals, is_new = map(np.array, zip(*pairs, strict=True))
    centre, scale = signals.mean(0), signals.std(0).clip(1e-9)
    model = LogisticRegression(C=0.3, class_weight={True: 5, False: 1}).fit((signals - centre) / scale, is_new)
    weights = model.coef_[0] / scale
    print(np.append(weights, model.intercept_ - centre @ weights).astype(float).round(1).tolist())


def measure(pools, turns):
    table = pd.DataFrame(
        {"task": pool.name, "case": case} | pool.run(files, checks)
        for pool in pools
        for turn in range(turns)
        for case, files, checks in pool.cases(turn)
    )
    figures = table.drop(columns=["task", "case"]).astype(float) * 100
    by_task = figures["reported"].groupby([table["case"], table["task"].str[:9]]).mean().unstack()
    print(figures.groupby(table["case"]).mean().assign(trials=table["case"].value_counts()).round(1).to_string())
    print(by_task.assign(mean=by_task.mean(axis=1)).round().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("step", choices=["report", "tune", "fit"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model's answers")
    parser.add_argument("--tasks", nargs="+", help="only the pools that start with these words")
    parser.add_argument("--rows", type=int, default=500, help="of each file")
    parser.add_argument("--turns", type=int, default=8, help="trials of each case, for each pool")
    parser.add_argument("--no-encoder", dest="encoder", action="store_false")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    flags.cache.mkdir(parents=True, exist_ok=True)
    load_model = cache(lambda: AutoBatchICL.from_pretrained(flags.model, progress=False))
    specs = map(str.strip, (REPORTING if flags.step == "report" else TUNING).split(";"))
    pools = (Trials(spec, flags, load_model) for spec in specs if spec.startswith(tuple(flags.tasks or [""])))
    (fit_weights if flags.step == "fit" else measure)(pools, flags.turns)


if __name__ == "__main__":
    main()
