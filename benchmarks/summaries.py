"""How far `summarise` and `suggest(like=)` can be trusted.

python benchmarks/summaries.py shares TASK_FOLDER...      coverage and width, beside the checks alone and ppi_py
python benchmarks/summaries.py topics TASK_FOLDER...      a class that is left out of the examples, at 10% of the file
python benchmarks/summaries.py discovery TASK_FOLDER...   topics against the true classes, beside MiniLM
python benchmarks/summaries.py rare TASK_FOLDER --filler TEXT_FILE...     a class of 100 rows among those lines
"""

import argparse
import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from peers import MINILM, embedded, joined
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from batchicl import AutoBatchICL, analysis
from batchicl.analysis.shares import proportion
from batchicl.data.tasks import Rows, TaskData
from batchicl.prediction import topics
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor

SHOTS, FILE_ROWS = 4, 2_000


class Recorded(Predictor):
    """Answers that were computed once. A text is its row's number."""

    def __init__(self, task, probabilities):
        super().__init__(task, passages=False, exact_matches=False)
        self.logits = np.log(probabilities + 1e-12)

    def score(self, texts, details=False):
        return Scores(self.logits[[int(text) for (text,) in texts]])


def split(task, count, draw=0):
    examples = task.draw(SHOTS, draw)
    rows = Rows.join([task.test, task.train])
    return examples, rows.take(at for at, text in enumerate(rows.texts) if text not in examples.texts).first(count)


def shares(model, task, flags):
    """The file has unequal classes. In its second half they have other sizes, and the texts are harder."""
    from ppi_py import ppi_mean_ci

    examples, rows = split(task, flags.rows)
    probabilities = model.fit(examples.texts, examples.labels, **task.fit_options).predict_proba(rows.texts)
    recorded = Model(Recorded(model.predictor_.task, probabilities))
    classes = model.classes_
    truth = np.array(rows.labels)[:, None] == classes
    chance = np.random.default_rng(0)
    halves = []
    for hardness in (0, 2):
        sizes = chance.permutation(np.geomspace(1, 0.1, len(classes))) / truth.sum(0).clip(1)
        weights = truth @ sizes * (1 + hardness * (1 - probabilities.max(1)))
        halves.append(chance.choice(len(rows), FILE_ROWS // 2, p=weights / weights.sum()))
    file, by = np.concatenate(halves), np.repeat([1, 2], FILE_ROWS // 2)
    texts, share = list(map(str, file)), truth[file].mean(0)
    change = truth[halves[1]].mean(0) - truth[halves[0]].mean(0)
    for checks in (50, 100, 200):
        for _ in range(flags.draws):
            drawn = chance.choice(FILE_ROWS, checks, replace=False)
            checked = {row: rows.labels[file[row]] for row in drawn.tolist()}
            known, guessed = truth[file[drawn]].astype(float), probabilities[file]
            alone = np.array([proportion(hits, checks)[1:] for hits in known.sum(0)]).T
            peer = [
                ppi_mean_ci(known[:, at], guessed[drawn, at], np.delete(guessed[:, at], drawn))
                for at in range(len(classes))
            ]
            intervals = {
                "shares": analysis.summarise(recorded, texts, checked=checked).shares[["low", "high"]].to_numpy().T,
                "changes": analysis.summarise(recorded, texts, by, checked).changes[["low", "high"]].to_numpy().T,
                "checks alone": alone,
                "ppi_py": np.array(peer)[..., 0].T,
            }
            for name, (low, high) in intervals.items():
                wanted = change if name == "changes" else share
                held = 100 * ((low - 1e-9 <= wanted) & (wanted <= high + 1e-9))
                rare = held[share < 0.05].mean() if (share < 0.05).any() else np.nan
                figures = {"coverage": held.mean(), "under 5%": rare, "width": 100 * (high - low).mean()}
                yield {"case": f"{name}, {checks:3}"} | figures


def new_topics(model, task, flags):
    for draw in range(flags.draws):
        examples, rows = split(task, 3_000, draw)
        candidates = [label for label in examples.classes() if rows.labels.count(label) >= flags.rows // 10]
        new = random.Random(draw).choice(candidates)
        examples = examples.take(at for at, label in enumerate(examples.labels) if label != new)
        old, added = (
            rows.take(at for at, label in enumerate(rows.labels) if (label == new) is side) for side in (False, True)
        )
        old = old.first(flags.rows * 9 // 10)
        file = Rows.join([old, added.first(len(old) // 9)])
        fit = model.fit(examples.texts, examples.labels, **task.fit_options).predictor_
        models = {"the LM": model}
        if flags.student:
            taught = rows.take(at for at, label in enumerate(rows.labels) if label != new).texts[len(old) :]
            models["its student"] = model.distill(taught, answers=flags.student, fine_tune=False)
        for name, each in models.items():
            with fit.lm.caching():
                found = [row for topic in analysis.summarise(each, file.texts).unfamiliar for row in topic.rows]
                is_false = bool(analysis.summarise(each, old.texts).unfamiliar)
                scope = each.in_scope(file.texts)
            precision = 100 * np.mean(np.array(found) >= len(old)) if found else np.nan
            auroc = 100 * roc_auc_score(np.arange(len(file)) < len(old), scope)
            alarms = {"reported": 100 * (precision >= 70), "truly new": precision, "false alarm": 100 * is_false}
            yield {"case": name, "AUROC": auroc} | alarms


def discovery(model, task, flags):
    rows = split(task, flags.rows)[1]
    members = np.zeros(len(rows))
    for number, topic in enumerate(analysis.summarise(model, rows.texts).unfamiliar):
        members[topic.rows] = number
    peer = topics.cluster(rows.texts, embedded(*joined(rows.texts), name=MINILM)).members
    for name, found in (("batchicl", members), ("MiniLM", peer)):
        yield {"case": name, "adjusted Rand index": 100 * adjusted_rand_score(rows.labels, found)}


def rare(model, task, flags):
    """The other classes' rows are in the file too, so the filler should be of other tasks."""
    filler = [line for path in flags.filler for line in path.read_text(encoding="utf-8").splitlines()]
    for draw in range(flags.draws):
        examples, rows = task.draw(2, draw), Rows.join([task.test, task.train])
        wanted = random.Random(draw).choice([label for label in examples.classes() if rows.labels.count(label) > 40])
        own = [at for at, label in enumerate(rows.labels) if label == wanted][:100]
        file = rows.take([*own, *(at for at, label in enumerate(rows.labels) if label != wanted)])
        texts = [*joined(file.texts), *filler][: 500 * len(own)]
        model.fit(joined(examples.texts), examples.labels, instruction=task.instruction)
        found = sum(row < len(own) for row in model.suggest(texts, 32, like=wanted))
        yield {"case": f"{wanted}", "rows": len(texts), "of the class": len(own), "found": found}


def main() -> None:
    trials = {"shares": shares, "topics": new_topics, "discovery": discovery, "rare": rare}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=list(trials))
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--student", type=int, metavar="ANSWERS", help="for topics: also try a student")
    parser.add_argument("--filler", type=Path, nargs="+", default=[])
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    tables = []
    for task in map(TaskData.load, flags.tasks):
        tables.append(pd.DataFrame(trials[flags.trial](model, task, flags)).groupby("case").mean())
        print(task.name, tables[-1].round(1).to_string(), sep="\n", flush=True)
    print("mean", pd.concat(tables).groupby("case").mean().round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
