"""A predictor with no LM, and a script that runs a job and the server on it."""

import json
import sys
from pathlib import Path

from fastapi.testclient import TestClient
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from batchicl.app.answering.columns import OutputColumns, OutputOptions
from batchicl.app.answering.jobs import Job
from batchicl.app.answering.processes import ProcessGroup
from batchicl.app.serving.routes import application
from batchicl.data.reading import read_table
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.task import Task

TEXTS = ["my invoice is wrong", "the invoice was charged twice", "my password fails", "reset the password please"]
LABELS = ["billing", "billing", "login", "login"]


class TfidfPredictor(Predictor):
    def __init__(self, texts=TEXTS, labels=LABELS, task=None, **domain):
        super().__init__(task or Task.parse(texts, labels, **domain))
        self.model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=30, class_weight="balanced"))
        self.model.fit(list(map(" ".join, self.support.texts)), self.support.labels)

    def refit(self, task):
        return TfidfPredictor(task=task)

    def score(self, texts, details=False):
        return Scores(self.model.predict_log_proba(list(map(" ".join, texts))))


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    output = OutputColumns(Model(TfidfPredictor()), OutputOptions())
    Job(read_table(source), [0], target, "jsonl", {}, False, False).run(ProcessGroup(None), lambda: output)
    with TestClient(application(output, 16, None)) as client:
        served = client.post("/predict", json={"texts": source.read_text().splitlines()[1:]}).json()["answers"]
    print(json.dumps({"served": served, "imported": sorted({"torch", "transformers"} & set(sys.modules))}))
