"""The inputs and results of a model that is called, which have the shapes of transformers' text classification."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import WrongTypeError, as_list
from batchicl.task.template import Fields

TopK = int | Literal["best"] | None
"""A number asks for a list of that many classes, None for a list of all, and "best" for one class with no list."""

# transformers gives a text's first and second parts under these keys.
PAIR_KEYS = ("text", "text_pair")


def check_top_k(top_k: TopK) -> None:
    """Refuse a value of `top_k` that is not a number of classes."""
    is_count = isinstance(top_k, Integral) and not isinstance(top_k, bool) and int(top_k) >= 1
    if not (is_count or top_k in ("best", None)):
        raise ValueError(f"top_k must be a whole number of at least 1, or None for all the classes, not {top_k!r}.")


def texts_of(inputs: Any, fields: Fields) -> list[Any]:
    """Return one input, or several, as a list of texts in a form that `predict` takes."""
    if isinstance(inputs, Mapping):
        _check_is_one_text(inputs, fields)
    texts = [inputs] if isinstance(inputs, str | Mapping) else as_list(inputs, "texts")
    return [_from_pair_keys(text, fields) for text in texts]


def results_for(inputs: Any, predictions: Predictions, classes: np.ndarray, top_k: TopK) -> Any:
    """Return the predictions as dicts of `label` and `score`, nested as a pipeline nests them for these inputs."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in classes]
    count = 1 if top_k == "best" else top_k

    results: list[Any] = []
    for row, probabilities in enumerate(predictions.probabilities):
        if row in predictions.errors:
            ranked = [{"label": None, "score": math.nan}]
        else:
            likeliest = np.argsort(-probabilities, kind="stable")[:count]  # a tie goes as it does in `predict`
            ranked = [{"label": labels[at], "score": float(probabilities[at])} for at in likeliest]
        results.append(ranked[0] if top_k == "best" else ranked)

    # A pipeline drops the outer list for a single input, except around the best class of a single string.
    if isinstance(inputs, Mapping) or (isinstance(inputs, str) and top_k != "best"):
        return results[0]
    return results


def _check_is_one_text(inputs: Mapping[str, Any], fields: Fields) -> None:
    """Refuse a table's row or batch. Under `datasets.map`, the result would overwrite the table's own `label`."""
    has_other_keys = not set(inputs) <= {*fields, *PAIR_KEYS}
    has_columns = any(isinstance(value, list | np.ndarray) for value in inputs.values())
    if has_other_keys or has_columns:
        raise WrongTypeError(
            f"A dict is one text, with a string for each of {list(fields)} and no other key. Pass several texts as a "
            "list. To add answers to a data set, use dataset.map(BatchPredictor(model), batched=True)."
        )


def _from_pair_keys(text: Any, fields: Fields) -> Any:
    """Return a dict with transformers' keys as a tuple of the model's fields. Return any other text as it is."""
    if not isinstance(text, Mapping) or set(text) == set(fields):
        return text
    keys = PAIR_KEYS[: len(text)]
    if not keys or set(text) != set(keys):
        return text
    if len(keys) != len(fields):
        raise ValueError(f"This model was fitted on texts with the fields {list(fields)}, not {list(keys)}.")
    return tuple(text[key] for key in keys)
