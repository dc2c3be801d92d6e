"""The calls that give a model's latents and embeddings to the user, for probes and plots of their own."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import read_without_task
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Model, Texts
from batchicl.protocol import Context, Query, Read, Site
from batchicl.task.inputs import WrongTypeError, as_list, field_names, read_texts
from batchicl.utils import autocast
from batchicl.wrappers.binding import lm_without_task
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.token_embeddings import TokenEmbeddings

# `latents` reads as many of a prompt's final tokens as the mean aggregator does, unless the aggregator has its own.
DEFAULT_LAST_TOKENS = 2

TensorKind = Literal["np", "pt"]
"""Latents are returned as a NumPy array or as a PyTorch tensor, which transformers calls by these names."""


class LatentCalls(Model):
    """This part of `LMModel` has the calls that read the LM's latents, and that give no answers."""

    engine: Engine

    @property
    def predictor_(self) -> LMPredictor:
        """The current fit, which never changes. Its `predict` gives all that is known of each text."""
        return cast(LMPredictor, super().predictor_)

    def latents(
        self,
        texts: Texts,
        layers: Iterable[int] | None = None,
        *,
        context: Context = "one_shot",
        last_tokens: int | None = None,
        site: Site | None = None,
        return_tensors: TensorKind = "np",
    ) -> Any:
        """Read the residual stream of each text, by default after each example alone.

        Args:
            texts: The texts to read, in the form that `fit` took.
            layers: The LM's blocks to read, counted from 0, or from the end if negative. By default, all are read.
            context: What the LM sees before a text. In "one_shot" it sees each example alone, in "zero_shot" none, and
                in "parallel" all side by side. In "sequential" it sees them in one prompt, which `prompts` shows.
            last_tokens: How many of the prompt's final tokens to read. By default it is the aggregator's number, or 2.
            site: Where in a block to read: "block" is its output, and "post_attention" lies between its attention and
                its MLP. By default it is the aggregator's site, or "block".
            return_tensors: "np" for a NumPy array, or "pt" for a PyTorch tensor on the CPU.

        Returns:
            An array [texts, examples, layers, last_tokens, hidden] in float32, with the examples in the caller's order.
            Only the context "one_shot" has the axis of the examples.

        Example:
            >>> model.latents(["My card was declined."], layers=[-1], return_tensors="pt")
        """
        _check_one_of("context", context, Context)
        _check_one_of("return_tensors", return_tensors, TensorKind)
        fit = self.predictor_
        read = _read_for(fit, layers, last_tokens, site)

        def after_each_example(queries: Sequence[Query]) -> Tensor:
            return fit.exact_lm.run(queries, context="one_shot", read=read).latents[:, fit.places]

        def in_one_pass(queries: Sequence[Query]) -> Tensor:
            return fit.exact_lm.run(queries, context=context, examples=fit.counted_places, read=read).latents

        shape = len(read.layers), read.last_tokens, self.engine.backbone.hidden_size
        if context == "one_shot":
            examples = len(fit.task)
            latents = fit.collect(after_each_example, texts, "Reading latents", examples, (examples, *shape))
        else:
            if context == "sequential":
                _warn_of_examples_past_the_window(fit)
            latents = fit.collect(in_one_pass, texts, "Reading latents", 1, shape)
        return _returned_as(latents, return_tensors)

    @torch.no_grad()
    @autocast.suspend()
    def latents_without_task(self, texts: Texts, *, return_tensors: TensorKind = "np") -> Any:
        """Read the residual stream of each text by itself, with no examples and no labels. This needs no fit.

        Args:
            texts: The texts to read, in any form that `fit` takes.
            return_tensors: "np" for a NumPy array, or "pt" for a PyTorch tensor on the CPU.

        Returns:
            An array [texts, 2, 9, hidden] in float32. The second axis has the prompt's last token, and then the mean
            over the text's tokens. The third has the mean of the unit latents in each eighth of the LM's blocks, and
            then those of the last block. These are the features that the reader compares.

        Example:
            >>> model.latents_without_task(["My card was declined."]).shape
        """
        _check_one_of("return_tensors", return_tensors, TensorKind)
        texts = as_list(texts, "texts")
        if not texts:
            raise ValueError("There are no texts.")
        fields = tuple(field_names(texts))
        latents = read_without_task(lm_without_task(self.engine, fields), read_texts(texts, fields))
        return _returned_as(latents.cpu(), return_tensors)

    def token_embeddings(self) -> TokenEmbeddings:
        """Return the LM's tokenizer and input embeddings, which describe a text with no pass of the LM.

        Returns:
            An object whose `encode(texts)` gives each text's token ids, and whose `look_up(ids)` gives their
            embeddings as an array [tokens, width].

        Example:
            >>> model.token_embeddings().encode(["My card was declined."])
        """
        return TokenEmbeddings(self.engine)


def block_numbers(layers: Iterable[int] | None, depth: int) -> tuple[int, ...]:
    """Return the blocks that a caller's `layers` name, counted from 0. None names all, and -1 names the last."""
    if layers is None:
        return tuple(range(depth))
    numbers = [_whole_number("Each layer", layer) for layer in as_list(layers, "layers")]
    if not numbers:
        raise ValueError("layers must name at least one block. To read them all, pass None.")
    if not all(-depth <= number < depth for number in numbers):
        raise ValueError(
            f"Layers {numbers} are out of range: blocks count 0 to {depth - 1}, or from the end, {-depth} to -1."
        )
    return tuple(number % depth for number in numbers)


def _read_for(fit: LMPredictor, layers: Iterable[int] | None, last_tokens: int | None, site: Site | None) -> Read:
    """Return what to read. The aggregator's options fill in whatever the caller left open."""
    config = fit.aggregator.config
    if last_tokens is None:
        last_tokens = getattr(config, "last_tokens", DEFAULT_LAST_TOKENS)
    if site is None:
        site = getattr(config, "site", "block")
    return Read(block_numbers(layers, fit.lm.depth), _whole_number("last_tokens", last_tokens), site)


def _warn_of_examples_past_the_window(fit: LMPredictor) -> None:
    wanted = fit.counted_places
    shown = fit.lm.fitting(wanted)
    if len(shown) < len(wanted):
        fit.lm.warn_once(f"The sequential context has room for only {len(shown):,} of the {len(wanted):,} examples.")


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise WrongTypeError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def _check_one_of(name: str, value: Any, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}.")


def _returned_as(latents: Tensor, kind: TensorKind) -> Any:
    return latents if kind == "pt" else latents.numpy()
