"""A model whose answers were computed once, so that a benchmark can summarise thousands of files drawn from them."""

import numpy as np
from latent_cache import cached_latents

from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.task import Task


class Recorded(Predictor):
    """A text is the number of its recorded row, in letters, since texts that differ only in digits count as copies."""

    def __init__(self, arrays, example_labels):
        """The embeddings of the examples, if there are any, follow those of the recorded rows."""
        first = len(arrays["probabilities"])
        examples = as_texts(range(first, first + len(example_labels)))
        super().__init__(Task.parse(examples, example_labels), passages=False, exact_matches=False)
        self.arrays = arrays

    def score(self, texts, details=False):
        rows = _rows_of(texts)
        scope, points = (self.arrays[name][rows] if name in self.arrays else None for name in ("scope", "points"))
        return Scores(np.log(self.arrays["probabilities"][rows] + 1e-12), scope, None, points)

    def embed(self, texts):
        return self.arrays["embeddings"][_rows_of(texts)] if "embeddings" in self.arrays else None


_TO_LETTERS, _TO_DIGITS = str.maketrans("0123456789", "bcdfghjklm"), str.maketrans("bcdfghjklm", "0123456789")


def as_texts(rows):
    return [f"row {str(row).translate(_TO_LETTERS)}" for row in rows]


def _rows_of(texts):
    return [int(text.removeprefix("row ").translate(_TO_DIGITS)) for (text,) in texts]


def as_model(arrays, example_labels):
    return Model(Recorded(arrays, example_labels))


def record(load_model, task, examples, texts, path):
    """Fit the model and answer the texts, unless `path` has those answers. The LM's features are kept beside it."""
    if not path.exists():
        with cached_latents(path.with_name("latents.sqlite")):
            predictor = load_model().fit(examples.texts, examples.labels, **task.fit_options).predictor_
            table = predictor.predict(texts, points=True)
        embeddings = predictor.embed([*predictor.task.read_texts(texts), *predictor.task.texts])
        np.savez(path, probabilities=table.probabilities, scope=table.scope, points=table.points, embeddings=embeddings)
    return dict(np.load(path))
