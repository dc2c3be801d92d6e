"""What a file of unlabelled texts adds, beside self-training on sentence encoders with the same labels and texts.

python benchmarks/unlabelled.py TASK_FOLDER... --shots 2 4 8 --plot gain.png

Each row is tested once, by a model that had the other folds as its unlabelled texts. Results are kept in --output,
and so are the latents, so a rerun after a change to the library runs no LM.
"""

import argparse
import json
import math
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from latent_cache import cached_latents
from peers import INVERSE_PENALTY, MINILM, MPNET, embedded, joined
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from batchicl import AutoBatchICL
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.utils import drawing
from batchicl.utils.hashing import package_digest

FOLDS, SELF_TRAINING_ROUNDS = 5, 10


def run_reader(model, task, examples, rows, folds):
    """Probabilities [rows, classes], without the texts and with them. The LM reads each row once."""
    options = task.fit_options | {"unlabelled": rows.texts, "reading_time": math.inf}
    whole = model.fit(examples.texts, examples.labels, **options).predictor_

    def answer(unlabelled, texts):
        fit = whole.refit(whole.task.with_domain(unlabelled))
        return fit.with_cache(whole.new_cache()).predict(texts).probabilities

    parts = [answer(rows.take(train).texts, rows.take(test).texts) for train, test in folds]
    return answer([], rows.texts), np.concatenate(parts)


def run_encoder(name, task, examples, rows, folds):
    """Logistic regression, with each label's wording as an example too.

    Self-training gives each class an equal number of its surest texts, more in each round, up to half of all.
    """
    classes = examples.classes()
    read = task.task(examples)
    known = embedded(*joined(examples.texts), *read.wordings, name=name)
    points = embedded(*joined(rows.texts), name=name)
    targets = list(map(classes.index, [*examples.labels, *read.classes]))
    head = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", max_iter=1000)
    parts = []
    for train, test in folds:
        head.fit(known, targets)
        for size in np.linspace(0, len(train) / 2 / len(classes), SELF_TRAINING_ROUNDS + 1)[1:]:
            surest = np.argsort(-head.predict_proba(points[train]), 0)[: math.ceil(size)]  # [size, classes]
            guesses = [*range(len(classes))] * len(surest)
            head.fit(np.concatenate([known, points[train[surest.ravel()]]]), targets + guesses)
        parts.append(head.predict_proba(points[test]))
    return head.fit(known, targets).predict_proba(points), np.concatenate(parts)


def measure(probabilities, truth):
    right = (probabilities.argmax(1) == truth).astype(float)
    return {"accuracy": 100 * right.mean(), "overconfidence": 100 * (probabilities.max(1) - right).mean()}


def paint(figure, table):
    axes = figure.subplots()
    for colour, (method, part) in enumerate(table.groupby("method", sort=False)):
        for has_texts, style in ((True, "o-"), (False, "o--")):
            means = part[part["unlabelled"] == has_texts].groupby("shots")["accuracy"].mean()
            name = f"{method}, {'with' if has_texts else 'without'} the file"
            axes.plot(means.index, means, style, color=f"C{colour}", label=name)
    axes.set_xscale("log")
    axes.set_xticks(means.index, means.index)
    axes.minorticks_off()
    axes.set(xlabel="labels a class", ylabel=f"mean accuracy on {table['task'].nunique()} tasks")
    figure.legend(loc="outside right upper")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--encoder")
    parser.add_argument("--methods", nargs="+", default=["batchicl", "mpnet", "MiniLM"])
    parser.add_argument("--shots", type=int, nargs="+", default=[4])
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("runs/unlabelled"))
    parser.add_argument("--plot")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    flags.output.mkdir(parents=True, exist_ok=True)
    model = AutoBatchICL.from_pretrained(flags.model, encoder=flags.encoder, progress=False)
    records = []
    for task, shots, draw, method in product(
        map(TaskData.load, flags.tasks), flags.shots, range(flags.draws), flags.methods
    ):
        cell = {"task": task.name, "shots": shots, "draw": draw, "method": method}
        lm = [Path(flags.model).name, Path(flags.encoder or "default").name, package_digest()] * (method == "batchicl")
        path = flags.output / f"{'-'.join(map(str, [*cell.values(), flags.rows, *lm]))}.json"
        if not path.exists():
            examples = task.draw(shots, draw)
            rows = Rows.join([task.test, task.train])
            rows = rows.take(at for at, text in enumerate(rows.texts) if text not in examples.texts).first(flags.rows)
            folds = list(KFold(FOLDS).split(rows.texts))
            if method == "batchicl":
                with cached_latents(flags.output / "latents.sqlite"):
                    results = run_reader(model, task, examples, rows, folds)
            else:
                results = run_encoder({"mpnet": MPNET, "MiniLM": MINILM}[method], task, examples, rows, folds)
            truth = list(map(examples.classes().index, rows.labels))
            path.write_text(json.dumps([measure(part, truth) for part in results]))
        records += [cell | {"unlabelled": bool(at)} | part for at, part in enumerate(json.loads(path.read_text()))]
    table = pd.DataFrame(records)
    for name in ("accuracy", "overconfidence"):
        summary = table.pivot_table(name, ["shots", "method", "unlabelled"], "task", sort=False)
        print(name, summary.assign(mean=summary.mean(axis=1)).round(1).to_string(), sep="\n")
    drawing.draw(flags.plot, paint, table)


if __name__ == "__main__":
    main()
