"""A model whose answers were computed once, so that a benchmark can summarise thousands of files drawn from them."""

import numpy as np
from latent_cache import cached_latents

from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.task import Task


class Recorded(Predictor):
    def __init__(self, arrays, texts, examples):
        """The `arrays` have a row for each of the `texts`. Any embeddings go on with a row for each example."""
        super().__init__(Task.parse(examples.texts, examples.labels), passages=False, exact_matches=False)
        self.arrays = arrays
        every_text = [*self.task.read_texts(texts), *self.task.texts]
        self.row_of = {self.task.shown(text): row for row, text in reversed(list(enumerate(every_text)))}
        self.support = self.task.as_shown

    def score(self, texts, details=False):
        rows = [self.row_of[text] for text in texts]
        scope, points = (self.arrays[name][rows] if name in self.arrays else None for name in ("scope", "points"))
        return Scores(np.log(self.arrays["probabilities"][rows] + 1e-12), scope, None, points)

    def embed(self, texts):
        return self.arrays["embeddings"][[self.row_of[text] for text in texts]] if "embeddings" in self.arrays else None


def record(load_model, task, examples, texts, path):
    """Fit the model and answer the texts, unless `path` has those answers. The LM's features are kept beside it."""
    if not path.exists():
        with cached_latents(path.with_name("latents.sqlite")):
            predictor = load_model().fit(examples.texts, examples.labels, **task.fit_options).predictor_
            table = predictor.predict(texts, points=True)
        embeddings = predictor.embed([*predictor.task.read_texts(texts), *predictor.task.texts])
        np.savez(path, probabilities=table.probabilities, scope=table.scope, points=table.points, embeddings=embeddings)
    return dict(np.load(path))
