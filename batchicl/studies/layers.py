"""Where in the LM's depth the examples take effect."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators import MeanAggregator
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Texts
from batchicl.protocol import Query, Read
from batchicl.studies import plots
from batchicl.task.inputs import paired_lists
from batchicl.utils import autocast, drawing


@torch.no_grad()
def meta_gradients(
    model: LMModel, texts: Texts, layers: Iterable[int] | None = None, *, plot: drawing.Target = None
) -> dict[str, np.ndarray]:
    """Subtract the zero-shot latent from each 1-shot latent, at the prompt's last token.

    Args:
        model: A fitted model.
        texts: As for `predict`.
        layers: Blocks, counted from 0. By default, all.
        plot: A picture file to draw.

    Returns:
        `vectors` [texts, examples, layers, hidden]; `relative_norm`, their length over the zero-shot latent's;
        and `layer`.

    Example:
        >>> analysis.meta_gradients(model, ["My card was declined."], layers=[2])
    """
    fit = model.predictor_
    read = Read(_layers(fit, layers))

    def latents(queries: Sequence[Query]) -> Tensor:
        alone = fit.lm.run(queries, context="zero_shot", read=read).latents
        shown = fit.lm.run(queries, context="one_shot", read=read).latents[:, fit.places]
        return torch.cat([alone[:, None], shown - alone[:, None]], 1)[:, :, :, 0]

    alone, vectors = fit.collect(latents, texts, "Reading latents", len(fit.task)).split([1, len(fit.task)], 1)
    norms = vectors.norm(dim=-1) / alone.norm(dim=-1)
    result = {"layer": np.array(read.layers), "vectors": vectors.numpy(), "relative_norm": norms.numpy()}
    drawing.draw(plot, plots.meta_gradients, result)
    return result


@torch.no_grad()
def induction_scores(model: LMModel, *, seed: int = 0) -> np.ndarray:
    """Measure how far each attention head acts as an induction head.

    Args:
        model: It need not be fitted.
        seed: For the random tokens.

    Returns:
        [blocks, heads] From 0 to 1.

    Example:
        >>> analysis.induction_scores(model).max(1)
    """
    return model.engine.induction_scores(seed).numpy()


@torch.no_grad()
@autocast.suspend()
def layer_sweep(
    model: LMModel,
    texts: Texts,
    labels: Iterable[Any],
    layers: Iterable[int] | None = None,
    *,
    plot: drawing.Target = None,
) -> dict[str, np.ndarray]:
    """Score `mean` at each block, with the model's examples.

    Args:
        model: A fitted model. If its aggregator is `mean`, that supplies the options.
        texts: Texts to test on.
        labels: Theirs.
        layers: Blocks, counted from 0. By default, all.
        plot: A picture file to draw.

    Returns:
        By `layer`: `accuracy`, `log_loss`, and the best head's `induction` score.

    Example:
        >>> analysis.layer_sweep(model, texts, labels, layers=[1, 2])
    """
    fit = model.require("classification").predictor_
    (texts, labels) = paired_lists(texts, labels)
    if unknown := [label for label in labels if label not in fit.task.classes]:
        raise ValueError(f"The label {unknown[0]!r} is not one of the model's classes, {list(fit.task.classes)}.")
    fit.task.read_texts(texts)
    chosen = _layers(fit, layers)
    mean = fit.aggregator if type(fit.aggregator) is MeanAggregator else MeanAggregator()
    states, _ = mean.fit_layers(fit.lm, fit.examples, chosen)
    logits = fit.collect(partial(mean.forward_layers, fit.lm, states), texts, "Sweeping", len(fit.task))
    targets = torch.tensor([fit.task.classes.index(label) for label in labels])
    try:
        strongest = induction_scores(model).max(1)[list(chosen)]
    except ValueError as error:
        warnings.warn(str(error), stacklevel=2)
        strongest = np.full(len(chosen), np.nan)
    result = {
        "layer": np.array(chosen),
        "accuracy": 100 * (logits.argmax(-1) == targets[:, None]).double().mean(0).numpy(),
        "log_loss": -logits.log_softmax(-1)[range(len(targets)), :, targets].mean(0).numpy(),
        "induction": strongest,
    }
    drawing.draw(plot, plots.layer_sweep, result)
    return result


def _layers(fit: LMPredictor, layers: Iterable[int] | None) -> tuple[int, ...]:
    return tuple(range(fit.lm.depth) if layers is None else map(operator.index, layers))
