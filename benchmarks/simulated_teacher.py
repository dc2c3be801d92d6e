"""One draw of a task, with a file to learn from, and teachers whose mistakes fall on the likeliest wrong class."""

import random

import numpy as np

SHOTS = 4


class Setting:
    """Four examples a class, a file of further rows, and test rows. `model` is fitted on the examples alone."""

    def __init__(self, model, task, draw, file_rows=700, test_rows=200):
        self.task = task
        self.draw = draw
        self.examples = task.draw(SHOTS, draw)
        self.test = task.test.first(test_rows)
        own = {text_of(text) for text in self.examples.texts}
        pool = task.pool()
        self.file = pool.take(row for row, text in enumerate(pool.texts) if text_of(text) not in own).first(file_rows)
        self.model = model.with_aggregator("auto").fit(self.examples.texts, self.examples.labels, **task.fit_options)

        # A teacher is asked about texts as the model shows them, so the labels are keyed by those.
        predictor = self.model.predictor_
        texts = predictor.task.read_texts(self.examples.texts + self.file.texts)
        classes = list(predictor.task.classes)
        self.right = {}
        self.wrong = {}
        labels = self.examples.labels + self.file.labels
        for text, label, chances in zip(texts, labels, self.model.predict_proba(texts), strict=True):
            (shown,) = predictor.task.shown(text)
            self.right[shown] = label
            self.wrong[shown] = next(classes[at] for at in np.argsort(-chances) if classes[at] != label)

    def teacher(self, accuracy, seed=0):
        """Return a teacher that is right for this share of the rows, chosen at random, and always the same on a row."""

        def answer(text):
            is_right = random.Random(f"{self.draw} {seed} {text}").random() < accuracy
            return self.right[text] if is_right else self.wrong[text]

        return lambda texts: [answer(text) for text in texts]

    def accuracy(self, model):
        return 100 * float(np.mean(model.predict(self.test.texts) == np.array(self.test.labels, object)))


def text_of(fields):
    (text,) = fields.values()
    return text
