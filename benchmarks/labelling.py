"""What `suggest` gains over random rows.

python benchmarks/labelling.py TASK_FOLDER...

So that each text is read only once, the model is the reader in its zero_shot context, with no encoder. Its prompt
lists all classes. A class with no label yet is never predicted.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import f1_score

from batchicl import AutoBatchICL
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.app.labelling import selection
from batchicl.data.tasks import TaskData
from batchicl.protocol import Query
from batchicl.task.unlabelled import RANDOM_ONE_IN
from batchicl.utils.tensors import cached_tensors

POOL, DRAWN, TEST, LABELS, ROUND = 400, 300, 200, 48, 16


class Setting:
    def __init__(self, model, task, cache):
        pool, test = task.pool().first(POOL), task.test.first(TEST)
        examples = task.draw(1, 0)
        fit = model.fit(examples.texts, examples.labels, **task.fit_options).predictor_
        self.reader, self.wordings = fit.aggregator, fit.aggregator.labelled_features(fit.state).wordings
        self.texts, self.size = fit.task.read_texts(pool.texts + test.texts), len(pool)
        self.targets = torch.tensor([fit.task.classes.index(label) for label in pool.labels + test.labels])

        def read():
            return dict(
                zip("abcd", self.reader.features(fit.lm, fit.state, list(map(Query, self.texts))).tensors, strict=True)
            )

        tensors = cached_tensors(cache / f"{task.name}.safetensors", read)
        self.features = Features(self.texts, *map(tensors.get, "abcd"))
        self.states = selection.read_states(model, self.texts[: self.size])

    def probabilities(self, examples, queries):
        """[queries, all classes]"""
        classes, targets = self.targets[examples].unique(return_inverse=True)
        result = torch.zeros(len(queries), len(self.wordings))

        def narrowed(features):
            return replace(features, label_scores=features.label_scores[..., classes])

        if len(classes) == 1:
            return result.index_fill(1, classes, 1)
        labelled = LabelledFeatures(
            narrowed(self.features[examples]), targets, torch.ones(len(targets)), narrowed(self.wordings[classes])
        )
        return result.index_copy(
            1, classes, self.reader.fit_head(labelled)[0].logits(narrowed(self.features[queries])).softmax(1)
        )

    def suggested(self, rows):
        labelled, states, texts = [], self.states[rows], [self.texts[row] for row in rows]
        for done in range(0, LABELS, ROUND):
            drawn = list(range(done, done + ROUND, RANDOM_ONE_IN))
            choices = [at for at in range(len(rows)) if at % RANDOM_ONE_IN and at not in labelled]
            labels = [(int(self.targets[rows[at]]),) for at in labelled]
            labelled += drawn + selection.choose(
                states, texts, choices, labelled, labels, labelled + drawn, ROUND - len(drawn)
            )
        return [rows[at] for at in labelled]

    def measure(self, examples):
        test = list(range(self.size, len(self.texts)))
        answers, truth = self.probabilities(examples, test).argmax(1), self.targets[test]
        return {
            "macro-F1": 100 * f1_score(truth, answers, average="macro"),
            "accuracy": 100 * float((answers == truth).double().mean()),
        }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path("runs/labelling"))
    flags = parser.parse_args()
    model, results = (
        AutoBatchICL.from_pretrained(flags.model, "reader:zero_shot", dtype=flags.dtype, encoder=False, progress=False),
        [],
    )
    for task in map(TaskData.load, flags.tasks):
        setting = Setting(model, task.in_scope(), flags.cache / Path(flags.model).name)
        for draw in range(flags.draws):
            rows = random.Random(draw).sample(range(setting.size), min(DRAWN, setting.size))
            for name, examples in {"random": rows[:LABELS], "suggested": setting.suggested(rows)}.items():
                results.append({"task": task.name, "labels": name} | setting.measure(examples))
    table = pd.DataFrame(results)
    table.to_json(flags.cache / "draws.json")
    print(table.pivot_table("macro-F1", "labels", "task", margins=True).to_markdown(floatfmt=".1f"))
    print(table.groupby("labels").mean(numeric_only=True).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
