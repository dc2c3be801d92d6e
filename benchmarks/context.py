"""What the examples in the LM's context are worth, as the labels that the probes learn from grow in number.

python benchmarks/context.py DATA/metatrain/{mpqa,snips,clickbait}

Each task is fitted once in each context. Heads are then fitted to the first labels alone, which needs no LM.
"""

import argparse
import warnings

import pandas as pd
import torch
from torch.nn.functional import cross_entropy

from batchicl import AutoBatchICL
from batchicl.data.tasks import TaskData

LABELS = (50, 150, 400)
TEST_ROWS = 200


def measure(model, task):
    """Yield the accuracy and the log loss for each number of labels."""
    examples, test = task.train.first(max(LABELS)), task.test.first(TEST_ROWS)
    fit = model.fit(examples.texts, examples.labels, **task.fit_options).predictor_
    queries = fit.state.featuriser.of_texts(fit.lm, fit.task.read_texts(test.texts))
    targets = torch.tensor([fit.task.classes.index(label) for label in test.labels])
    labelled = fit.aggregator.labelled_features(fit.state)
    order = torch.randperm(len(labelled.targets), generator=torch.manual_seed(0))
    for count in LABELS:
        head, _ = fit.aggregator.fit_head(labelled.take(order[:count].sort().values))
        logits = head.logits(queries)
        accuracy = 100 * float((logits.argmax(1) == targets).float().mean())
        yield {"labels": count, "accuracy": accuracy, "log loss": float(cross_entropy(logits, targets))}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    base = AutoBatchICL.from_pretrained(flags.model, progress=False)
    results = pd.DataFrame(
        {"task": task.name, "context": context} | figures
        for task in map(TaskData.load, flags.tasks)
        for context in ("parallel", "zero_shot")
        for figures in measure(base.with_aggregator(f"reader:{context}"), task)
    )
    print(results.pivot_table("accuracy", "task", ["labels", "context"]).round(1).to_string())
    print(results.pivot_table(["accuracy", "log loss"], "labels", "context").round(3).to_string())


if __name__ == "__main__":
    main()
