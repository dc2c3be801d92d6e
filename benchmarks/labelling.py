"""Measures what labelling the rows that `suggest` picks gains over labelling random rows.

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

# These sizes are rough choices, which keep a run short.
# The LM reads this many of a task's training rows.
POOL_ROWS = 400
# Each draw takes this many of those rows, as the file to be labelled.
DRAWN_ROWS = 300
# The result is measured on this many test rows.
TEST_ROWS = 200
# Each method labels this many rows in all.
LABELS = 48
# `suggest` picks this many rows at a time, and then sees their labels.
ROUND = 16
# The cache's files hold `Features.tensors` under these names.
TENSOR_NAMES = "abcd"


class Setting:
    """A setting holds one task's features: the pool's rows first, and then the test rows."""

    def __init__(self, model, task, cache):
        pool = task.pool().first(POOL_ROWS)
        test = task.test.first(TEST_ROWS)
        # This fit only sets the prompt, and reads the classes' wordings.
        examples = task.draw(1, 0)
        fit = model.fit(examples.texts, examples.labels, **task.fit_options).predictor_
        self.reader = fit.aggregator
        self.wordings = self.reader.labelled_features(fit.state).wordings
        self.texts = fit.task.read_texts(pool.texts + test.texts)
        self.pool_size = len(pool)
        self.targets = torch.tensor([fit.task.classes.index(label) for label in pool.labels + test.labels])

        def read():
            features = self.reader.features(fit.lm, fit.state, list(map(Query, self.texts)))
            return dict(zip(TENSOR_NAMES, features.tensors, strict=True))

        tensors = cached_tensors(cache / f"{task.name}.safetensors", read)
        self.features = Features(self.texts, *(tensors[name] for name in TENSOR_NAMES))
        self.states = selection.read_states(model, self.texts[: self.pool_size])

    def probabilities(self, examples, queries):
        """Fit a head to some rows, and return its probabilities [queries, all classes] for others."""
        classes, targets = self.targets[examples].unique(return_inverse=True)
        result = torch.zeros(len(queries), len(self.wordings))
        if len(classes) == 1:
            return result.index_fill(1, classes, 1)

        def of_labelled_classes(features):
            return replace(features, label_scores=features.label_scores[..., classes])

        labelled = LabelledFeatures(
            features=of_labelled_classes(self.features[examples]),
            targets=targets,
            weights=torch.ones(len(targets)),
            wordings=of_labelled_classes(self.wordings[classes]),
        )
        head, _ = self.reader.fit_head(labelled)
        logits = head.logits(of_labelled_classes(self.features[queries]))
        return result.index_copy(1, classes, logits.softmax(1))

    def suggested(self, rows):
        """Return those of the shuffled `rows` that would be labelled in rounds of `suggest`."""
        states = self.states[rows]
        texts = [self.texts[row] for row in rows]
        labelled = []
        for done in range(0, LABELS, ROUND):
            # Every few places are kept for rows that are taken at random, as on the labelling page.
            at_random = list(range(done, done + ROUND, RANDOM_ONE_IN))
            choices = [at for at in range(len(rows)) if at % RANDOM_ONE_IN and at not in labelled]
            labels = [(int(self.targets[rows[at]]),) for at in labelled]
            taken = labelled + at_random
            labelled = taken + selection.choose(states, texts, choices, labelled, labels, taken, ROUND - len(at_random))
        return [rows[at] for at in labelled]

    def measure(self, examples):
        """Return the scores on the test rows, in points, of a head that is fitted to these rows."""
        test = list(range(self.pool_size, len(self.texts)))
        answers = self.probabilities(examples, test).argmax(1)
        truth = self.targets[test]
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
    model = AutoBatchICL.from_pretrained(
        flags.model, "reader:zero_shot", dtype=flags.dtype, encoder=False, progress=False
    )
    results = []
    for task in map(TaskData.load, flags.tasks):
        setting = Setting(model, task.in_scope(), flags.cache / Path(flags.model).name)
        for draw in range(flags.draws):
            rows = random.Random(draw).sample(range(setting.pool_size), min(DRAWN_ROWS, setting.pool_size))
            methods = {"random": rows[:LABELS], "suggested": setting.suggested(rows)}
            for name, examples in methods.items():
                results.append({"task": task.name, "labels": name} | setting.measure(examples))
    table = pd.DataFrame(results)
    table.to_json(flags.cache / "draws.json")
    print(table.pivot_table("macro-F1", "labels", "task", margins=True).to_markdown(floatfmt=".1f"))
    print(table.groupby("labels").mean(numeric_only=True).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
