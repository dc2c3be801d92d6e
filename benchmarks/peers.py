"""Other ways to learn from a few examples, on the draws that `batchicl evaluate` uses.

python -m pip install --requirement benchmarks/peers-requirements.txt
python benchmarks/peers.py TASK_FOLDER... --shots 2 8
"""

import argparse
import tempfile
import warnings
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from batchicl.data.tasks import TaskData
from batchicl.prediction.predictions import Predictions
from batchicl.studies.cells import Method, run_cell
from batchicl.studies.report import Report

MPNET, MINILM = "sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2"
# The embeddings have unit length, so scikit-learn's default penalty would leave the probabilities almost flat.
INVERSE_PENALTY = 100
RIDGE_PENALTY = 1.0


def joined(texts: list[dict[str, str]]) -> list[str]:
    return ["\n".join(text.values()) for text in texts]


@cache
def encoder(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name)


@cache  # all draws have the same test rows, so only the first one's time includes them
def embedded(*texts: str, name: str = MPNET) -> np.ndarray:
    return encoder(name).encode(list(texts))


def mpnet_logistic(task, examples):
    """A text's scope is its cosine with the nearest example."""
    points = embedded(*joined(examples.texts))
    head = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000).fit(points, examples.labels)

    def answer(texts):
        queries = embedded(*joined(texts))
        return Predictions(head.predict_proba(queries), scope=(queries @ points.T).max(1).clip(0, 1))

    return answer


def minilm_logistic(task, examples):
    points = embedded(*joined(examples.texts), name=MINILM)
    head = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000).fit(points, examples.labels)
    return lambda texts: head.predict_proba(embedded(*joined(texts), name=MINILM))


def mpnet_one_vs_rest(task, examples):
    """With balanced classes, and the one threshold that is best in cross-validation."""
    points, truth = embedded(*joined(examples.texts)), MultiLabelBinarizer().fit_transform(examples.labels)
    head = OneVsRestClassifier(LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", max_iter=1000))
    left_out = np.zeros(truth.shape)
    for train, test in KFold(5).split(points):
        left_out[test] = head.fit(points[train], truth[train]).predict_proba(points[test])
    threshold = max(np.arange(0.05, 0.95, 0.05), key=lambda cut: f1_score(truth, left_out >= cut, average="micro"))
    head.fit(points, truth)
    return lambda texts: Predictions(head.predict_proba(embedded(*joined(texts))), float(threshold))


def mpnet_ridge(task, examples):
    """Each label's wording is one more example. The scores are only roughly scaled to be probabilities."""
    read = task.task(examples)
    points = np.concatenate([embedded(*joined(examples.texts)), embedded(*read.wordings)])
    targets = [*map(read.classes.index, examples.labels), *range(len(read.classes))]
    head = Ridge(RIDGE_PENALTY).fit(points, np.eye(len(read.classes))[targets])
    return lambda texts: softmax(10 * head.predict(embedded(*joined(texts))).astype(float), 1)


def overlap(task, examples):
    """Logistic regression on the cosine of two fields' character 3- and 4-grams."""
    grams = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), alternate_sign=False)

    def cosines(texts):
        first, second = map(grams.transform, zip(*(text.values() for text in texts), strict=True))
        return np.asarray(first.multiply(second).sum(1))

    return _on_measure(cosines, examples)


def minilm_cosine(task, examples):
    """Logistic regression on the cosine of two fields' embeddings."""

    def cosines(texts):
        first, second = (embedded(*field, name=MINILM) for field in zip(*map(dict.values, texts), strict=True))
        return (first * second).sum(1, keepdims=True)

    return _on_measure(cosines, examples)


def _on_measure(measure, examples):
    head = make_pipeline(StandardScaler(), LogisticRegression()).fit(measure(examples.texts), examples.labels)
    return lambda texts: head.predict_proba(measure(texts))


def setfit(task, examples):
    """With all of the package's default settings."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    classes = sorted(set(examples.labels))
    data = Dataset.from_dict({"text": joined(examples.texts), "label": list(map(classes.index, examples.labels))})
    model = SetFitModel.from_pretrained(MPNET)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, save_strategy="no", report_to="none", show_progress_bar=False)
        Trainer(model, arguments, train_dataset=data).train()
    return lambda texts: np.asarray(model.predict_proba(joined(texts), as_numpy=True))


def main() -> None:
    peers = mpnet_logistic, minilm_logistic, mpnet_ridge, mpnet_one_vs_rest, overlap, minilm_cosine, setfit
    fits = {fit.__name__: fit for fit in peers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--methods", nargs="+", choices=list(fits), default=list(fits))
    parser.add_argument("--shots", type=int, nargs="+", default=[8])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("runs/peers"))
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", "Label not .* is present")  # a rare label is missing from some folds
    methods = [Method(name, [name, MPNET, INVERSE_PENALTY, RIDGE_PENALTY], fits[name]) for name in flags.methods]
    plan = product(flags.shots, range(flags.draws), map(TaskData.load, flags.tasks), methods)
    cells = [
        run_cell(method, task, shots, draw, flags.rows, flags.output)
        for shots, draw, task, method in plan
        if method.fit not in (overlap, minilm_cosine) or len(task.train.texts[0]) == 2
        if (method.fit is mpnet_one_vs_rest) == (task.kind.multilabel)
    ]
    report = Report(cells, about=vars(flags) | {"output": str(flags.output)})
    report.save(flags.output)
    print(report.table())


if __name__ == "__main__":
    main()
