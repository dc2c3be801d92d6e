"""`AutoBatchICL`, the library's entry point."""

import copy
import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from batchicl.aggregators.base import REGISTRY, Aggregator, check_choice, resolve
from batchicl.fitted import Fitted
from batchicl.inputs import class_label_names, example_positions, warn_of_spellings
from batchicl.location import Location
from batchicl.protocol import Kind, Read, Site
from batchicl.saved import task_record
from batchicl.saved.models import Source, snapshot
from batchicl.saved.snapshot import Snapshot
from batchicl.task import Task, paired_lists
from batchicl.wrappers import identity
from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.decoding import decode
from batchicl.wrappers.engine import Engine, check_route
from batchicl.wrappers.memory import in_smaller_batches

Texts = Iterable[str | Mapping[str, Any]]


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "classes_")` tells whether a model is fitted."""


class AutoBatchICL:
    """A causal language model that learns a task from labelled examples, whatever their order.

    Args:
        lm: A Hugging Face causal LM, with or without a PEFT adapter. It is left as it was.
        tokenizer: Its tokenizer.
        aggregator: An `Aggregator`, a registered name, or "auto".
        route: "auto" takes the fastest exact way to run the LM; "plain" runs whole prompts with no cache.
        chat: Whether to use the tokenizer's chat template. By default, if it has one.
        batch_tokens: The most tokens in one batch. Lower it to save memory.
        blocks: The path of the LM's list of blocks, such as "model.layers", where it is not found by itself.
        progress: Whether long work shows progress bars.
    """

    def __init__(
        self,
        lm: Any,
        tokenizer: Any,
        aggregator: str | Aggregator = "auto",
        *,
        route: str = "auto",
        chat: bool | None = None,
        batch_tokens: int | None = None,
        blocks: str | None = None,
        progress: bool = True,
    ) -> None:
        check_choice(aggregator)
        self.lm, self.tokenizer = lm, tokenizer
        self._engine = Engine(Backbone(lm, blocks, batch_tokens), tokenizer, route, chat, progress)
        self._saved_task: dict[str, Any] | None = None
        self._choose(aggregator)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        aggregator: str | Aggregator = "auto",
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        device_map: Any = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        subfolder: str | None = None,
        local_files_only: bool = False,
        trust_remote_code: bool = False,
        saved_wording: bool = True,
        base_model: str | os.PathLike[str] | None = None,
        route: str = "auto",
        chat: bool | None = None,
        batch_tokens: int | None = None,
        blocks: str | None = None,
        progress: bool = True,
    ) -> Self:
        """Load an LM or a saved batchicl model, from the Hub or a folder. One saved with its examples comes fitted.

        `device` and `dtype` default to the best that the hardware has. A saved model supplies its aggregator and
        settings unless they are given here, and `base_model` says where its LM is now. With `saved_wording=False`,
        a later `fit` does not take its task's wording as the defaults.
        """
        check_choice(aggregator)
        check_route(route)
        source = Source.find(
            Location(os.fspath(name), revision, subfolder, token, cache_dir, local_files_only), base_model
        )
        task = source.task()
        settings = {"route": route, "chat": chat, "batch_tokens": batch_tokens, "blocks": blocks, "dtype": dtype}
        model = cls._unfitted(source, aggregator, device, progress, device_map, trust_remote_code, **settings)
        if not saved_wording:
            model._saved_task = None
        if task is not None:
            fit = model._learn(resolve(model._choice, task.kind), task)._fitted()
            # On other hardware, rounding could tip a choice such as the layer.
            choices = source.choices(model._engine.backbone) if aggregator == "auto" else {}
            if choices and fit.aggregator.choices(fit.state) != choices:
                model._learn(fit.aggregator.with_options(**choices), task)
        return model

    @classmethod
    def _unfitted(
        cls,
        source: Source,
        aggregator: str | Aggregator,
        device: Any,
        progress: bool,
        device_map: Any = None,
        trust_remote_code: bool = False,
        **given: Any,
    ) -> Self:
        settings = source.settings(**{"blocks": None} | given)
        saved_aggregator = source.aggregator() if aggregator == "auto" else None
        loaded = source.load(device, settings.pop("dtype"), device_map, trust_remote_code)
        model = cls(loaded.lm, loaded.tokenizer, saved_aggregator or aggregator, progress=progress, **settings)
        model._engine.origin, model._engine.suggested_dtype = loaded.origin, loaded.suggested_dtype
        model._saved_task = source.task_record
        return model

    def save_pretrained(self, folder: str | os.PathLike[str], *, include_examples: bool = True) -> None:
        """Save the aggregator, any adapter, and the fitted task. The base model is named, not copied."""
        self._snapshot(include_examples).save(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        include_examples: bool = False,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a batchicl model",
    ) -> str:
        """Upload what `save_pretrained` writes, without the examples unless asked. Returns the commit's URL."""
        url = self._snapshot(include_examples).push(repo_id, private, token, commit_message)
        if self._fit and not include_examples:
            warnings.warn(
                "The examples were not uploaded, so whoever loads this model calls fit first. "
                "To share them, pass include_examples=True.",
                stacklevel=2,
            )
        return url

    def with_aggregator(self, aggregator: str | Aggregator) -> Self:
        """An unfitted model that shares this one's LM and settings."""
        other = copy.copy(self)
        other._choose(aggregator)
        return other

    @property
    def route(self) -> str:
        """How the LM is run: "packed" or "cached", which both encode each example once, or "plain"."""
        return self._engine.choice[0]

    @property
    def route_reason(self) -> str:
        """Why no faster route is taken."""
        return self._engine.choice[1]

    @property
    def classes_(self) -> np.ndarray:
        """The caller's own label values, sorted."""
        return self._fitted("classification").task.class_array()

    @property
    def aggregator_(self) -> Aggregator:
        """The aggregator of the current fit."""
        return self._fitted().aggregator

    @property
    def state_(self) -> Any:
        """What that aggregator made of the examples, such as `state_.layer` for `mean`."""
        return self._fitted().state

    def fit(
        self,
        texts: Texts,
        labels: Iterable[Any],
        *,
        instruction: str | None = None,
        template: str | None = None,
        label_names: Mapping[Any, str] | None = None,
        list_labels: bool | None = None,
        kind: Kind | None = None,
    ) -> Self:
        """Learn a task. If this fails, the previous fit stays usable.

        Args:
            texts: Strings, or dicts of the template's fields.
            labels: One string, number or boolean for each text; for generation, the answers.
            instruction: What the task is, in a sentence.
            template: How an example is written, such as "Review: {text}\\nSentiment: {label}".
            label_names: How labels are worded in the prompt. By default as given, with spaces for underscores.
            list_labels: Whether the instruction lists the labels. By default, unless they fill half the window.
            kind: "classification", the default, or "generation".

        A model that was saved with a task uses that task's values as the defaults, unless no label is one of its own.
        """
        label_names = class_label_names(labels) if label_names is None else label_names
        texts, labels = paired_lists(texts, labels)
        given: dict[str, Any] = {"instruction": instruction, "template": template, "label_names": label_names}
        given |= {"list_labels": list_labels, "kind": kind}
        task = Task(texts, labels, task_record.completed(given, self._saved_task, labels, self._engine.warn_once))
        task.check_label_names()
        task.warn_of_contradictions()
        return self._learn(resolve(self._choice, task.kind), task)

    def add_examples(self, texts: Texts, labels: Iterable[Any]) -> Self:
        """Append examples. In float32 the others are not encoded again, unless a new class changes the instruction."""
        fit = self._fitted()
        texts, labels = paired_lists(texts, labels)
        task = fit.task.with_examples(fit.task.texts + fit.task.read_texts(texts), fit.task.labels + labels)
        task.warn_of_contradictions(start=len(fit.task))
        return self._learn(fit.aggregator, task, fit)

    def remove_examples(self, indices: Iterable[int]) -> Self:
        """Drop the examples at these positions. The rest keep their order."""
        fit = self._fitted()
        removed = set(example_positions(indices, len(fit.task)))
        kept = [index for index in range(len(fit.task)) if index not in removed]
        task = fit.task.with_examples([fit.task.texts[i] for i in kept], [fit.task.labels[i] for i in kept])
        return self._learn(fit.aggregator, task, fit)

    def predict(self, texts: Texts) -> np.ndarray:
        """The most probable label for each text."""
        return self.classes_[self.predict_proba(texts).argmax(1)]

    @torch.no_grad()
    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Probabilities [texts, classes], with columns in the order of `classes_`."""
        fit = self._fitted("classification")
        queries = fit.asked(texts)
        probabilities = np.empty((len(queries), len(fit.task.classes)))
        for rows, logits in fit.in_chunks(fit.logits, queries, "Predicting"):
            probabilities[rows] = logits.cpu().double().softmax(-1).numpy()
        return probabilities

    @torch.no_grad()
    def generate(self, texts: Texts, max_new_tokens: int = 32) -> list[str]:
        """The greedy answer for each text, after `fit(..., kind="generation")`."""
        fit = self._fitted("generation")
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        queries = fit.asked(texts, max_new_tokens)
        answers: dict[int, str] = {}
        for rows, part in fit.in_chunks(partial(decode, fit.lm, fit.logits, max_new_tokens), queries, "Generating"):
            answers.update(zip(rows, part, strict=True))
        return [answers[row] for row in range(len(queries))]

    @torch.no_grad()
    def latents(
        self,
        texts: Texts,
        layers: Iterable[int] | None = None,
        *,
        last_tokens: int | None = None,
        site: Site | None = None,
    ) -> np.ndarray:
        """1-shot latents [texts, examples, layers, last_tokens, hidden] in float32, examples in the caller's order.

        `layers` defaults to all blocks; `last_tokens` and `site` to the aggregator's, or else to 2 and "block".
        """
        fit = self._fitted()
        read = Read(
            tuple(range(fit.lm.depth) if layers is None else map(operator.index, layers)),
            getattr(fit.aggregator.config, "last_tokens", 2) if last_tokens is None else last_tokens,
            site or getattr(fit.aggregator.config, "site", "block"),
        )
        queries = fit.queries(texts)
        latents = np.empty((0, len(fit.task), len(read.layers), read.last_tokens, 0), dtype=np.float32)
        run = partial(fit.lm.run, context="one_shot", read=read)
        for rows, output in fit.in_chunks(run, queries, "Reading latents", passes=len(fit.task)):
            if not latents.size:
                latents = np.empty((len(queries), *output.latents.shape[1:]), dtype=np.float32)
            latents[rows] = output.latents[:, fit.places].cpu().numpy()
        return latents

    def prompts(self, text: str | Mapping[str, Any]) -> dict[str, Any]:
        """The exact prompts for a text: `{"zero_shot": prompt, "one_shot": [a prompt for each example]}`."""
        fit = self._fitted()
        (query,), prompter = fit.queries([text]), fit.lm.prompter
        return {"zero_shot": prompter.text((), query), "one_shot": [prompter.text((at,), query) for at in fit.places]}

    def __sklearn_clone__(self) -> Self:
        return self  # as an estimator's parameter it is only read, and a copy of the LM could fill the memory

    def _choose(self, aggregator: str | Aggregator) -> None:
        check_choice(aggregator)
        if isinstance(aggregator, Aggregator):
            identity.check_same(aggregator.saved_for, self._engine.backbone)
        self._choice = aggregator
        self._fit: Fitted | None = None

    def _snapshot(self, include_examples: bool) -> Snapshot:
        if (fit := self._fit) is None:
            choice = self._choice
            aggregator = (
                choice if isinstance(choice, Aggregator) else None if choice == "auto" else REGISTRY[choice].default()
            )
            return snapshot(self._engine, aggregator, task=self._saved_task)
        return snapshot(
            self._engine,
            fit.aggregator,
            choices=fit.aggregator.choices(fit.state),
            task=task_record.describe(fit.task),
            examples=task_record.describe_examples(fit.task) if include_examples else None,
        )

    @torch.no_grad()
    def _learn(self, aggregator: Aggregator, task: Task, earlier: Fitted | None = None) -> Self:
        warn_of_spellings(task.wordings)
        fit = in_smaller_batches(self._engine.backbone, lambda: Fitted(self._engine, aggregator.eval(), task, earlier))
        if fit is None:
            raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
        self._fit = fit
        return self

    def _fitted(self, kind: Kind | None = None) -> Fitted:
        fit = self._fit
        if fit is None:
            raise NotFittedError("This model has no examples yet. Call fit(texts, labels) first.")
        if kind and fit.task.kind != kind:
            method = "generate" if kind == "classification" else "predict"
            raise NotFittedError(f"This model is fitted for {fit.task.kind}. Call {method}, or fit with kind={kind!r}.")
        return fit
