"""A model with no LM, whose answers a test dictates."""

import numpy as np

from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.inputs import as_several
from batchicl.task.task import Task

CLASSES = ("billing", "login", "shipping")


class ScriptedPredictor(Predictor):
    """It looks up the first field of each text, and is unsure of a text that ends in a question mark."""

    def __init__(self, task, answers):
        super().__init__(task, passages=False)
        self.answers = answers

    def refit(self, task):
        raise AssertionError("The model was fitted again.")

    def score(self, texts, details=False):
        given = [as_several(self.answers.get(text[0], self.task.classes[0])) for text in texts]
        signs = np.array([[1.0 if label in own else -1.0 for label in self.task.classes] for own in given])
        return Scores(signs * np.array([[0.1 if text[0].endswith("?") else 5] for text in texts]))


def scripted(answers, classes=CLASSES, several=False, examples=None, **domain):
    texts = examples or [f"example {number}" for number in range(len(classes))]
    labels = [[label] for label in classes] if several else list(classes)
    return Model(ScriptedPredictor(Task.parse(texts, labels, new_classes=None, **domain), answers))
