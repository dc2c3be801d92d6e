"""`AutoBatchICL`, the library's entry point."""

import copy
import operator
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import check_assesses, check_choice, known
from batchicl.format.folder import TOKENIZER
from batchicl.format.location import Location
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.options import LoadOptions
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.predictions import Predictions
from batchicl.protocol import Kind, Query, Read, Site
from batchicl.saved.promise import SavedCalibration
from batchicl.saved.snapshot import Snapshot, snapshot
from batchicl.saved.source import Source
from batchicl.saved.state import State
from batchicl.task.inputs import as_list, example_positions, listed, warn_of_errors
from batchicl.task.kinds import KINDS, LABELLING
from batchicl.task.options import TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.task import Example
from batchicl.utils import drawing
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder

Model = TypeVar("Model", bound="AutoBatchICL")
Texts = Iterable[str | Mapping[str, Any] | Sequence[str]]


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "classes_")` tells whether a model is fitted."""


class AutoBatchICL:
    """A causal language model that learns a task from labelled examples, whatever their order.

    Args:
        lm: A Hugging Face causal LM, with or without a PEFT adapter. It is left as it was.
        tokenizer: Its tokenizer.
        aggregator: An `Aggregator`, a registered name, or "auto".

    The keywords are those of `from_pretrained`.
    """

    def __init__(
        self,
        lm: Any,
        tokenizer: Any,
        aggregator: str | Aggregator = "auto",
        *,
        encoder: str | os.PathLike[str] | None = None,
        route: str = "auto",
        chat: bool | None = None,
        batch_tokens: int | None = None,
        blocks: str | None = None,
        progress: bool = True,
    ) -> None:
        self.lm, self.tokenizer = lm, tokenizer
        self._learner = Learner(
            Engine(Backbone(lm, blocks, batch_tokens), tokenizer, route, chat, progress), aggregator
        )
        if encoder is not None:
            engine = self._learner.engine
            engine.encoder = SentenceEncoder(Location(os.fspath(encoder)).reached(), engine.backbone.device)
        self._fit: LMPredictor | None = None

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        aggregator: str | Aggregator = "auto",
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        encoder: str | os.PathLike[str] | None = None,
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

        A saved model supplies its aggregator and settings, unless they are given here.
        """
        given = locals()
        check_choice(aggregator)
        source = Source.find(name, LoadOptions(**{option.name: given[option.name] for option in fields(LoadOptions)}))
        task = source.task()  # damage is reported before the LM is loaded
        model = load_unfitted(cls, source, aggregator)
        if task is not None:
            learner = model._learner
            task = source.on_lm(task, learner.engine.backbone, aggregator)
            model._fit = learner.promising(learner.fit_saved(task), learner.saved_calibration(task))
        return model

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, include_examples: bool = True, include_state: bool = True
    ) -> None:
        """Save the aggregator, any adapter, and the fitted task. The base model is named, not copied.

        With the examples go any calibration rows, and their state, which makes loading quick and may take 100 MB.
        Unlabelled texts are never saved, only what was learned from them.
        """
        self._snapshot(include_examples, include_state).save(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        include_examples: bool = False,
        include_state: bool = True,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a batchicl model",
    ) -> str:
        """Upload what `save_pretrained` writes, without the examples unless asked. Returns the commit's URL.

        A new repo is private, unless `private=False`.
        """
        url = self._snapshot(include_examples, include_state).push(repo_id, private, token, commit_message)
        if self._fit and not include_examples:
            warnings.warn(
                "The examples were not uploaded, so whoever loads this model calls fit first. "
                "To share them, pass include_examples=True.",
                stacklevel=2,
            )
        return url

    def with_aggregator(self, aggregator: str | Aggregator) -> Self:
        """An unfitted model that shares this one's LM and settings."""
        return with_learner(self, self._learner.with_aggregator(aggregator))

    @property
    def route(self) -> str:
        """How the LM is run: "packed" or "cached", which both encode each example once, or "plain"."""
        return self._learner.engine.choice[0]

    @property
    def route_reason(self) -> str:
        """Why no faster route is taken."""
        return self._learner.engine.choice[1]

    @property
    def classes_(self) -> np.ndarray:
        """The caller's own label values, sorted."""
        return predictor_of(self, *LABELLING).task.class_array()

    @property
    def examples_(self) -> list[Example]:
        """Each example's `text` and `label`, in the caller's order, which `remove_examples` counts by."""
        return predictor_of(self).task.listed()

    @property
    def aggregator_(self) -> Aggregator:
        """The aggregator of the current fit."""
        return predictor_of(self).aggregator

    @property
    def state_(self) -> Any:
        """What that aggregator made of the examples, such as `state_.layer` for `mean`."""
        return predictor_of(self).state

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
        descriptions: Mapping[Any, str] | None = None,
        schema: Any = None,
        unlabelled: Texts | None = None,
        off_topic: Texts | None = None,
        prior: Prior | None = None,
        new_classes: Collection[Any] = (),
    ) -> Self:
        """Learn a task. If this fails, the previous fit stays usable.

        Args:
            texts: Strings; or for several fields, dicts, tuples or lists of strings.
            labels: One string, number or boolean for each text, or a list of them; for generation, strings or dicts.
            instruction: What the task is, in a sentence.
            template: How an example is written, such as "Review: {text}\\nSentiment: {label}".
            label_names: How labels are worded in the prompt. By default as given, with spaces for underscores.
            list_labels: Whether the instruction lists the labels. By default, unless they fill half the window.
            kind: "classification", the default; "multi_label", the default if the labels are lists; or "generation".
            descriptions: A sentence on what a label means. A label that has one needs no example.
            schema: For answers that are dicts, a JSON Schema or a pydantic model. By default, it is inferred from them.
            unlabelled: Texts like those to be classified, which may be those very texts. A sample of them shows how
                common the classes are, and how real texts differ from the examples. They are never saved.
            off_topic: Texts that no class fits, which sharpen `in_scope`. They are saved with the examples.
            prior: How common the classes are in real texts: "balanced"; as in the "examples"; as estimated on the
                "unlabelled" texts; or a dict of shares. By default "unlabelled" if there are any, else "balanced".
            new_classes: Labels, or keys of `descriptions`, that are classes of their own though they look like others.

        A model that was saved with a task uses that task's values as the defaults, if the classes are the same and no
        other instruction or template is given. For the same classes and wording, a calibration stays too.
        """
        options = TaskOptions(kind, instruction, template, label_names, list_labels, descriptions, schema)
        others = {"unlabelled": unlabelled, "off_topic": off_topic, "prior": prior}
        task = self._learner.task(texts, labels, options, **others, new_classes=as_list(new_classes, "new_classes"))
        task.check_label_names()
        task.warn_of_contradictions()
        fit, earlier = self._learner.fit(task), self._fit
        if earlier and earlier.calibration and not task.is_like(earlier.task):
            self._fit = None
            warnings.warn("This is another task than was calibrated, so it has no promise yet.", stacklevel=2)
        return self._refitted(fit)

    def add_examples(self, texts: Texts, labels: Iterable[Any], *, new_classes: Collection[Any] = ()) -> Self:
        """Append examples. A text that is an example already keeps its place, and takes the new label.

        The LM reads only what has changed, which with a new class is everything.

        Args:
            texts: As in `fit`.
            labels: Likewise. One that differs from a class only by case, spacing or a likely typo is refused.
            new_classes: Such labels that are meant as classes of their own.
        """
        fit = predictor_of(self)
        task = fit.task.corrected(texts, labels, as_list(new_classes, "new_classes"))
        task.warn_of_contradictions(start=len(fit.task))
        return self._refitted(self._learner.fit(task, fit.aggregator, fit))

    def remove_examples(self, indices: Iterable[int]) -> Self:
        """Drop the examples at these positions in `examples_`. The rest keep their order."""
        fit = predictor_of(self)
        removed = set(example_positions(indices, len(fit.task)))
        kept = [index for index in range(len(fit.task)) if index not in removed]
        task = fit.task.with_examples([fit.task.texts[i] for i in kept], [fit.task.labels[i] for i in kept])
        return self._refitted(self._learner.fit(task, fit.aggregator, fit))

    def predict(self, texts: Texts, *, abstain: bool = False) -> Any:
        """An array with the most probable label for each text; with several labels, a list of lists.

        It has None for a text that is too long to be read whole, and a warning says so. With `abstain`, it also has
        None where the confidence is under the threshold of `calibrate`, which is set again if the model has changed.
        """
        fit = predictor_of(self, *LABELLING)
        if not abstain:
            return self._predictions(texts).labels(self.classes_)
        if (promise := fit.promise()) is None:
            raise ValueError("abstain=True needs a threshold for the present examples. Call calibrate first.")
        texts = fit.task.read_texts(texts)
        predictions, has_text = self._predictions(texts, assessed=True), np.array(list(map(any, texts)), dtype=bool)
        return predictions.labels(self.classes_, promise.answers(predictions.confidence) & has_text)

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Probabilities [texts, classes], in the order of `classes_`, given that some class fits.

        With several labels, each stands by itself. A text that is too long to be read whole has NaN.
        """
        return self._predictions(texts).probabilities

    def in_scope(self, texts: Texts) -> np.ndarray:
        """For each text, the probability that any class fits it."""
        fit = predictor_of(self, *LABELLING)
        check_assesses(fit.aggregator, "in_scope")
        return np.asarray(self._predictions(texts, assessed=True).scope)

    def calibrate(
        self, texts: Texts, labels: Iterable[Any], precision: float = 0.95, *, plot: drawing.Target = None
    ) -> float:
        """Set the threshold of `predict(abstain=True)`, and return the share of texts that will be answered.

        With 90% confidence, at least `precision` of those answers are right. The rows are kept with the examples.

        Args:
            texts: A random sample of real traffic, apart from the examples.
            labels: Their labels, with None where no class fits.
            precision: The share of the answers that must be right.
            plot: A picture file for precision against the share answered.
        """
        fit = predictor_of(self, *LABELLING)
        rows = CalibrationSet.read(fit.task, texts, labels, precision, self._learner.training.rows)
        drawing.check(plot)
        promise = (fit := self._learner.promising(fit, rows)).promise(plot)
        assert promise is not None
        self._fit = fit
        return promise.answered

    def generate(self, texts: Texts, max_new_tokens: int | None = None, *, return_confidence: bool = False) -> Any:
        """A list with the greedy answer for each text: strings, or dicts if the examples' answers are.

        A warning names the answers that ran out of tokens. Such a string is cut short, and such a dict is None.
        So is the answer to a text that is too long to be read whole.

        Args:
            texts: As in `fit`.
            max_new_tokens: By default, an answer goes on until it ends, repeats itself, or fills the LM's window.
            return_confidence: Give a pair: the answers, and an array with the LM's probability of each.
        """
        decoded = predictor_of(self, "generation").generate(texts, max_new_tokens)
        warn_of_errors({row: own.error for row, own in enumerate(decoded) if own.error}, len(decoded))
        if cut := [row for row, own in enumerate(decoded) if not (own.finished or own.error)]:
            message = f"{len(cut)} of {len(decoded)} answers ran out of tokens (index {listed(cut)})."
            cause = (
                "A larger max_new_tokens may let them finish." if max_new_tokens else "They showed no sign of ending."
            )
            warnings.warn(f"{message} {cause}", stacklevel=2)
        answers = [own.answer for own in decoded]
        return (answers, np.array([own.confidence for own in decoded])) if return_confidence else answers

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
        fit = predictor_of(self)
        read = Read(
            tuple(range(fit.lm.depth) if layers is None else map(operator.index, layers)),
            getattr(fit.aggregator.config, "last_tokens", 2) if last_tokens is None else last_tokens,
            site or getattr(fit.aggregator.config, "site", "block"),
        )

        def one_shot(queries: Sequence[Query]) -> Tensor:
            return fit.lm.run(queries, context="one_shot", read=read).latents[:, fit.places]

        empty = len(fit.task), len(read.layers), read.last_tokens, 0
        return fit.collect(one_shot, texts, "Reading latents", len(fit.task), empty).numpy()

    def prompts(self, text: str | Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
        """The exact prompts for a text: `{"zero_shot": prompt, "one_shot": [a prompt for each example]}`."""
        return predictor_of(self).prompts(text)

    def __sklearn_clone__(self) -> Self:
        return self  # as an estimator's parameter it is only read, and a copy of the LM could fill the memory

    def _predictions(self, texts: Any, assessed: bool = False) -> Predictions:
        predictions = predictor_of(self, *LABELLING).predictions(texts, assessed)
        warn_of_errors(predictions.errors, len(predictions.probabilities))
        return predictions

    def _refitted(self, fit: LMPredictor) -> Self:
        calibration = self._fit.calibration if self._fit else None
        self._fit = self._learner.promising(fit, calibration and calibration.unset())
        return self

    def _snapshot(self, include_examples: bool, include_state: bool) -> Snapshot:
        engine, choice, training = self._learner.engine, self._learner.aggregator, self._learner.training
        if not include_examples:
            training = replace(training, rows=frozenset())
        if (fit := self._fit) is None:
            aggregator = (
                choice if isinstance(choice, Aggregator) else None if choice == "auto" else known()[choice].default()
            )
            return snapshot(engine, aggregator, task=self._learner.saved_task, training=training)
        summary = fit.aggregator.summarise_unlabelled(fit.state) if include_examples else {}
        examples = None
        if include_examples:
            examples = fit.task.examples_record(bool(summary)) | {"calibration": self._calibration_record(fit)}
        choices = fit.aggregator.choices(fit.state)
        tensors = fit.lm.as_tensors() if include_examples and include_state else {}
        state = State.of(engine, tensors) if tensors else None
        return snapshot(
            engine,
            fit.aggregator,
            choices=choices,
            task=fit.task.record(),
            examples=examples,
            training=training,
            state=state,
            unlabelled_summary=summary,
        )

    def _calibration_record(self, fit: LMPredictor) -> dict[str, Any] | None:
        """A promise that cannot be kept is saved without a threshold, so that whoever loads it is refused as well."""
        promise = None
        with suppress(ValueError):
            promise = fit.promise()
        if fit.calibration is None:
            return None
        identity = self._learner.identity(fit.task, fit.aggregator) if promise else None
        return SavedCalibration(replace(fit.calibration, promise=promise), identity).record()


# The layers above reach into a model through these alone.


def load_unfitted(cls: type[Model], source: Source, aggregator: str | Aggregator) -> Model:
    saved_aggregator = source.aggregator() if aggregator == "auto" else None
    encoder, loaded = source.encoder(), source.load()
    settings = {name: getattr(source.options, name) for name in ("route", "chat", "batch_tokens", "blocks", "progress")}
    model = cls(loaded.lm, loaded.tokenizer, saved_aggregator or aggregator, **settings)
    engine = model._learner.engine
    engine.origin, engine.suggested_dtype, engine.encoder = loaded.origin, loaded.suggested_dtype, encoder
    choices = source.choices(engine.backbone) if aggregator == "auto" else {}
    engine.has_base_tokenizer = not (source.saved and source.saved.has(TOKENIZER))
    training = source.training() if aggregator == "auto" else replace(source.training(), figures={})
    saved: dict[str, Any] = {"saved_task": source.saved_task, "saved_choices": choices, "saved": source.saved}
    model._learner = replace(
        model._learner, **saved, saved_promise=source.promise_on(engine.backbone), training=training
    )
    return model


def learner_of(model: AutoBatchICL) -> Learner:
    return model._learner


def with_learner(model: Model, learner: Learner) -> Model:
    other = copy.copy(model)
    other._learner, other._fit = learner, None
    return other


def predictor_of(model: AutoBatchICL, *kinds: Kind) -> LMPredictor:
    if (fit := model._fit) is None:
        raise NotFittedError("This model has no examples yet. Call fit(texts, labels) first.")
    if kinds and fit.task.kind not in kinds:
        if fit.task.kind == "multi_label" and "classification" in kinds:
            raise NotFittedError("This needs a task with one label for each text, and the model's has several.")
        method = KINDS[fit.task.kind].method
        raise NotFittedError(f"This model is fitted for {fit.task.kind}. Call {method}, or fit with kind={kinds[0]!r}.")
    return fit
