"""The studies of where in the LM's depth the examples take effect."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators import MeanAggregator
from batchicl.lm_latents import block_numbers
from batchicl.lm_model import LMModel
from batchicl.prediction.model import Texts
from batchicl.protocol import Query, Read
from batchicl.studies import plots
from batchicl.task.inputs import paired_lists
from batchicl.utils import autocast, drawing


@torch.no_grad()
def meta_gradients(
    model: LMModel, texts: Texts, layers: Iterable[int] | None = None, *, plot: drawing.Target = None
) -> dict[str, np.ndarray]:
    """Measure how each example moves a text's latent: the 1-shot latent less the zero-shot one, at the last token.

    Args:
        model: A fitted model, whose examples are shown one at a time.
        texts: The texts whose latents are read, in any form that `predict` takes.
        layers: The LM's blocks to read, counted from 0, or from the end if negative. By default all are read.
        plot: The path of a picture to write, which shows the relative norms by block.

    Returns:
        A dict of arrays. `vectors` [texts, examples, layers, hidden] holds the differences. `relative_norm`
        [texts, examples, layers] is their length over the zero-shot latent's. `layer` lists the blocks.

    Example:
        >>> analysis.meta_gradients(model, ["My card was declined."], layers=[2])
    """
    predictor = model.predictor_
    example_count = len(predictor.task)
    read = Read(block_numbers(layers, predictor.lm.depth))

    def latents_and_differences(queries: Sequence[Query]) -> Tensor:
        """Return the zero-shot latent and then the differences, as a tensor [queries, 1 + examples, layers, hidden]."""
        zero_shot = predictor.exact_lm.run(queries, context="zero_shot", read=read).latents[:, None]
        one_shot = predictor.exact_lm.run(queries, context="one_shot", read=read).latents[:, predictor.places]
        return torch.cat([zero_shot, one_shot - zero_shot], 1)[:, :, :, 0]  # only one position was read

    collected = predictor.collect(latents_and_differences, texts, "Reading latents", passes=example_count)
    zero_shot, vectors = collected.split([1, example_count], 1)
    norms = vectors.norm(dim=-1) / zero_shot.norm(dim=-1)
    result = {"layer": np.array(read.layers), "vectors": vectors.numpy(), "relative_norm": norms.numpy()}
    drawing.draw(plot, plots.meta_gradients, result)
    return result


@torch.no_grad()
def induction_scores(model: LMModel, *, seed: int = 0) -> np.ndarray:
    """Measure how far each attention head acts as an induction head.

    The LM reads some random tokens twice. In the repeat, a head's score is its mean attention from each token to the
    token that followed it the first time.

    Args:
        model: The model whose LM is measured. It need not be fitted.
        seed: The random seed with which the tokens are drawn.

    Returns:
        An array [blocks, heads] of scores from 0 to 1.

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
    """Test the `mean` aggregator at each of the LM's blocks, with the model's examples.

    Args:
        model: A model that is fitted for classification. If its aggregator is `mean`, the sweep uses its options.
        texts: The texts to test on, in any form that `predict` takes.
        labels: The true label of each text, which must be one of the model's classes.
        layers: The LM's blocks to try, counted from 0, or from the end if negative. By default all are tried.
        plot: The path of a picture to write, which shows the accuracy and the induction score by block.

    Returns:
        A dict of arrays with a value for each block: its number as `layer`, the `accuracy` in per cent, the
        `log_loss` in nats, and its best head's `induction` score, which is NaN if the LM has none.

    Example:
        >>> analysis.layer_sweep(model, texts, labels, layers=[1, 2])
    """
    predictor = model.require("classification").predictor_
    task = predictor.task
    texts, labels = paired_lists(texts, labels)
    for label in labels:
        if label not in task.classes:
            raise ValueError(f"The label {label!r} is not one of the model's classes, {list(task.classes)}.")
    task.read_texts(texts)  # refuses bad texts before the long work
    chosen = block_numbers(layers, predictor.lm.depth)

    mean = predictor.aggregator if type(predictor.aggregator) is MeanAggregator else MeanAggregator()
    states, _ = mean.fit_layers(predictor.exact_lm, predictor.examples, chosen)
    logits_by_layer = partial(mean.forward_layers, predictor.exact_lm, states)
    logits = predictor.collect(logits_by_layer, texts, "Sweeping", passes=len(task))  # [texts, layers, classes]
    targets = torch.tensor([task.classes.index(label) for label in labels])
    is_right = logits.argmax(-1) == targets[:, None]
    true_log_probabilities = logits.log_softmax(-1)[range(len(targets)), :, targets]

    try:
        best_induction = induction_scores(model).max(1)[list(chosen)]
    except ValueError as error:  # the sweep stands without them
        warnings.warn(str(error), stacklevel=2)
        best_induction = np.full(len(chosen), np.nan)
    result = {
        "layer": np.array(chosen),
        "accuracy": 100 * is_right.double().mean(0).numpy(),
        "log_loss": -true_log_probabilities.mean(0).numpy(),
        "induction": best_induction,
    }
    drawing.draw(plot, plots.layer_sweep, result)
    return result
