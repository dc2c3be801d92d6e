"""The functions that trace a model's answers back to its examples, and to the words of the text."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Texts
from batchicl.protocol import Query
from batchicl.studies import plots
from batchicl.studies.explanation_report import Explanation, Explanations, Neighbour
from batchicl.studies.word_effects import word_effects
from batchicl.task.inputs import example_positions, refuse_errors
from batchicl.task.kinds import LABELLING
from batchicl.task.task import Task
from batchicl.utils import autocast, drawing

# `influence` leaves out at most this many examples, since each costs a refit. It is a rough choice, not tuned.
MAX_LEFT_OUT = 500
# A text with several fields is shown on one line, with this between them.
_FIELD_SEPARATOR = " / "


def explain(model: LMModel, texts: Texts, count: int = 3) -> Explanations:
    """Tell why each text got its answer, by the nearest examples and by the effect of leaving out each word.

    Leaving out the words costs up to 32 more passes for each text.

    Args:
        model: A model that is fitted for classification or a multi-label task.
        texts: The texts whose answers are explained, in any form that `predict` takes.
        count: The number of nearest examples to show for each text.

    Returns:
        A list with an explanation for each text, which prints readably. Each has the `prediction`, its `confidence`,
        the nearest `examples` with their labels' sources, and the `words` with their effects.

    Example:
        >>> print(analysis.explain(model, ["My card was declined."]))
    """
    _check_count(count)
    predictor = model.require(*LABELLING).predictor_
    task = predictor.task
    reader = _as_reader(predictor)
    queries = task.read_texts(texts)
    nearest = reader.predict(queries, neighbours=count)
    assert nearest.neighbours is not None and nearest.similarity is not None
    predictions = nearest if reader is predictor else predictor.predict(queries)
    refuse_errors(predictions.errors | nearest.errors)

    labels = list(map(_without_numpy, task.plain_labels()))
    origins = task.origins
    answers = predictions.labels(model.classes_.astype(object))
    # The model reads a text without the sentences that the examples share, such as a footer.
    as_read = predictor.support.shared.without
    # Only a person's label settles a text's answer, whatever its words.
    settled = {as_read(text) for text, origin in zip(task.texts, origins, strict=True) if not origin.is_taught}
    explanations = Explanations()
    for row, query in enumerate(queries):
        neighbours = [
            Neighbour(at, _FIELD_SEPARATOR.join(task.texts[at]), labels[at], similarity, origins[at].source)
            for at, similarity in zip(nearest.neighbours[row].tolist(), nearest.similarity[row].tolist(), strict=True)
        ]
        text = as_read(query)
        effects = [] if text in settled else word_effects(predictor, text, predictions.chosen[row])
        confidence = float(predictions.confidence[row])
        explanations.append(Explanation(_FIELD_SEPARATOR.join(query), answers[row], confidence, neighbours, effects))
    return explanations


@torch.no_grad()
@autocast.suspend()
def influence(
    model: LMModel, texts: Texts, *, examples: Iterable[int] | None = None, plot: drawing.Target = None
) -> np.ndarray:
    """Measure how much each example supports each text's answer, by leaving the example out.

    Args:
        model: A model that is fitted for classification.
        texts: The texts whose answers are studied, in any form that `predict` takes.
        examples: The positions of up to 500 examples, which are left out one at a time. The default is all of them.
        plot: The path of a picture to write, which shows the most influential examples for the first text.

    Returns:
        An array [texts, examples] of how far the predicted label's probability falls without the example. The only
        example of a class has NaN.

    Example:
        >>> analysis.influence(model, ["My card was declined."])
    """
    predictor = model.require("classification").predictor_
    example_count = len(predictor.task)
    chosen = example_positions(range(example_count) if examples is None else examples, example_count)
    if not 0 < len(chosen) <= MAX_LEFT_OUT:
        raise ValueError(f"influence takes 1 to {MAX_LEFT_OUT} examples. List their positions in examples=.")

    # The only example of a class stays in, since the model would otherwise lack the class.
    places = torch.tensor(predictor.places)[chosen]
    targets = predictor.examples.targets.cpu()
    is_alone = targets.bincount()[targets[places]] == 1
    left_out = one_hot(places, len(targets)) * ~is_alone[:, None]
    # The first weighting keeps every example, and each later one lacks one.
    kept = 1 - torch.cat([torch.zeros_like(left_out[:1]), left_out])
    logits = predictor.reweighted(predictor.examples.weights * kept.to(predictor.lm.device))

    def probability_of_answer(queries: Sequence[Query]) -> Tensor:
        """Return the probability [queries, weightings] of the label that the whole model predicts."""
        probabilities = logits(queries).softmax(-1)
        predicted = probabilities[:, :1].argmax(-1, keepdim=True)
        return probabilities.take_along_dim(predicted, -1)[..., 0]

    probabilities = predictor.collect(probability_of_answer, texts, "Leaving out")
    falls = (probabilities[:, :1] - probabilities[:, 1:]).masked_fill(is_alone, torch.nan).numpy()
    title = "first text: fall in its predicted label's probability without the example"
    drawing.draw(plot, plots.examples, _captions(predictor.task, chosen), falls[0], title)
    return falls


def nearest_examples(model: LMModel, texts: Texts, count: int = 3) -> dict[str, np.ndarray]:
    """Find the examples that are most similar to each text, by cosine in the reader's latents.

    Args:
        model: A model that is fitted for classification or a multi-label task.
        texts: The texts to look up, in any form that `predict` takes.
        count: The number of examples to find for each text.

    Returns:
        A dict of arrays [texts, count], with the nearest first: each `example`'s position, its `label`, the label's
        `source`, which is "person" or a teacher's name, and its `similarity` to the text.

    Example:
        >>> analysis.nearest_examples(model, ["My card was declined."], count=2)
    """
    _check_count(count)
    reader = _as_reader(model.require(*LABELLING).predictor_)
    predictions = reader.predict(texts, neighbours=count)
    refuse_errors(predictions.errors)
    assert predictions.neighbours is not None and predictions.similarity is not None
    if not len(predictions.neighbours):
        raise ValueError("There are no texts.")
    return {
        "example": predictions.neighbours,
        "label": _label_array(reader.task)[predictions.neighbours],
        "source": _source_array(reader.task)[predictions.neighbours],
        "similarity": predictions.similarity,
    }


@torch.no_grad()
@autocast.suspend()
def mislabelled_examples(model: LMModel, *, plot: drawing.Target = None) -> dict[str, np.ndarray]:
    """Rank the examples by how little the other examples support their labels.

    Args:
        model: A model that is fitted for classification.
        plot: The path of a picture to write, which shows the most suspect examples.

    Returns:
        A dict of arrays with a value for each example, the most suspect first: the `example`'s position, its `label`,
        the label's `source`, which is "person" or a teacher's name, the `likeliest_label`, and the `doubt`, which is
        one minus the leave-one-out probability of its label.

    Example:
        >>> analysis.mislabelled_examples(model)["example"][:3]
    """
    reader = _as_reader(model.require("classification").predictor_)
    assert isinstance(reader.aggregator, ReaderAggregator)
    # Indexing by `places` puts the examples in the caller's order.
    logits = reader.aggregator.loo_logits(reader.state).cpu().double().numpy()[reader.places]
    targets = reader.examples.targets.cpu().numpy()[reader.places]
    probabilities = softmax(logits + reader.log_prior, 1)
    doubt = 1 - probabilities[np.arange(len(targets)), targets]
    drawing.draw(plot, plots.examples, _captions(reader.task, range(len(targets))), doubt, "doubt in the label")

    order = np.argsort(-doubt, kind="stable")
    return {
        "example": order,
        "label": _label_array(reader.task)[order],
        "source": _source_array(reader.task)[order],
        "likeliest_label": model.classes_[probabilities.argmax(1)][order],
        "doubt": doubt[order],
    }


def _check_count(count: int) -> None:
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")


def _as_reader(predictor: LMPredictor) -> LMPredictor:
    """Return the predictor if it uses the reader, and otherwise fit the shipped reader on the same examples."""
    if isinstance(predictor.aggregator, ReaderAggregator):
        return predictor
    return predictor.refit(predictor.task, ReaderAggregator.default())


def _label_array(task: Task) -> np.ndarray:
    """Return an array of each example's label, or in a multi-label task, of its list of labels."""
    if task.kind.multilabel:
        return np.fromiter(task.plain_labels(), dtype=object)
    return task.class_array()[[index for (index,) in task.members]]


def _source_array(task: Task) -> np.ndarray:
    return np.array([origin.source for origin in task.origins], dtype=object)


def _captions(task: Task, examples: Iterable[int]) -> list[str]:
    marks = [", by a teacher" if origin.is_taught else "" for origin in task.origins]
    return [f"{at} [{task.labels[at]}{marks[at]}] {_FIELD_SEPARATOR.join(task.texts[at])}" for at in examples]


def _without_numpy(label: Any) -> Any:
    """Return a label, or a list of labels, with Python's own scalars, which print more plainly than NumPy's."""
    if isinstance(label, list):
        return list(map(_without_numpy, label))
    return label.item() if isinstance(label, np.generic) else label
