"""`AutoBatchICL`, the library's entry point."""

import copy
import operator
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from batchicl import selection
from batchicl.aggregators.base import Aggregator, check_choice, check_has_scope
from batchicl.format.location import Location
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.options import NO_ENCODER, LoadOptions
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.predictions import Predictions
from batchicl.protocol import Query, Read, Site
from batchicl.saved.source import Source
from batchicl.student import distillation
from batchicl.student.student import Student, Texts
from batchicl.task.inputs import as_list, example_positions, field_names, read_texts, warn_of_errors, warn_of_unfinished
from batchicl.task.kinds import LABELLING
from batchicl.task.options import Kind, TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.spans import moved_spans
from batchicl.task.task import Example
from batchicl.utils import drawing
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.hashing import row_digest
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder

Model = TypeVar("Model", bound="AutoBatchICL")


class AutoBatchICL:
    """A causal language model that learns a task from labelled examples, whatever their order.

    Args:
        lm: A Hugging Face causal LM, with or without a PEFT adapter. It is left as it was.
        tokenizer: Its tokenizer.
        aggregator: An `Aggregator`, a registered name, or "auto".
        **keywords: Those of `from_pretrained`.

    Example:
        >>> model = AutoBatchICL(lm, tokenizer)
    """

    def __init__(
        self,
        lm: Any,
        tokenizer: Any,
        aggregator: str | Aggregator = "auto",
        *,
        encoder: str | os.PathLike[str] | Literal[False] | None = None,
        route: str = "auto",
        chat: bool | None = None,
        batch_tokens: int | None = None,
        blocks: str | None = None,
        progress: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        disk_cache: bool = True,
    ) -> None:
        self.lm, self.tokenizer = lm, tokenizer
        engine = Engine(Backbone(lm, blocks, batch_tokens), tokenizer, route, chat, progress)
        engine.disk_cache = DiskCache(cache_dir, disk_cache)
        self._learner = Learner(engine, aggregator)
        if encoder and encoder not in NO_ENCODER:
            engine.encoder = SentenceEncoder(
                Location(os.fspath(encoder), cache_dir=cache_dir).reached(), engine.backbone.device
            )
        self._predictor: LMPredictor | None = None
        self._picked: frozenset[str] = frozenset()  # see `Task.picked`

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        aggregator: str | Aggregator = "auto",
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        encoder: str | os.PathLike[str] | Literal[False] | None = None,
        device_map: Any = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        disk_cache: bool = True,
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
        """Load an LM or a saved batchicl model. A saved one supplies its aggregator and settings as the defaults.

        Args:
            name: A Hub name or a folder.
            aggregator: An `Aggregator`, a registered name such as "mean" or "reader:zero_shot", or "auto".

        Returns:
            A model. It is fitted if it was saved with its examples.

        Example:
            >>> model = AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-360M", device="cpu")
        """
        given = locals()
        check_choice(aggregator)
        source = Source.find(name, LoadOptions(**{option.name: given[option.name] for option in fields(LoadOptions)}))
        task = source.task()  # damage is reported before the LM is loaded
        learner = Learner.load(source, aggregator)
        backbone = learner.engine.backbone
        model = cls(backbone.model, learner.engine.tokenizer.original, blocks=source.options.blocks)
        model._learner = learner
        if task is not None:
            task = source.on_lm(task, backbone, aggregator)
            model._predictor = learner.calibrated(learner.fit_saved(task), learner.calibration_for(task))
        return model

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, include_examples: bool = True, include_state: bool = True
    ) -> None:
        """Save the aggregator, any adapter, and the fitted task. The base model is named, not copied.

        Args:
            folder: Any earlier save in it is replaced, and other files stay.
            include_examples: With them go any calibration rows, and what unlabelled texts showed, but never those
                texts.
            include_state: What the LM made of the examples. It makes loading quick, and may take 100 MB.

        Example:
            >>> model.save_pretrained("router")
        """
        self._learner.snapshot(self._predictor, include_examples, include_state).save(folder)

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
        """Upload what `save_pretrained` writes, in one commit.

        Args:
            repo_id: Such as "your-name/router".
            include_examples: Unless this is set, the examples stay with you.
            include_state: As in `save_pretrained`.
            private: A new repo is private, and examples go to no public one, unless this is False.
            token: By default, that of `hf auth login` or HF_TOKEN.
            commit_message: For the repo's history.

        Returns:
            The commit's URL.

        Example:
            >>> model.push_to_hub("your-name/router")  # doctest: +SKIP
        """
        url = self._learner.snapshot(self._predictor, include_examples, include_state).push(
            repo_id, private, token, commit_message
        )
        if self._predictor and not include_examples:
            warnings.warn(
                "The examples were not uploaded, so whoever loads this model calls fit first. "
                "To share them, pass include_examples=True.",
                stacklevel=2,
            )
        return url

    def with_aggregator(self, aggregator: str | Aggregator) -> Self:
        """Try another aggregator without loading the LM again.

        Args:
            aggregator: As in `from_pretrained`.

        Returns:
            An unfitted model that shares this one's LM and settings.

        Example:
            >>> model.with_aggregator("mean").fit(texts, labels)
        """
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
        return predictor_of(self, *LABELLING, "spans").task.class_array()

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
        label_order: Sequence[Any] | None = None,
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

        A model that was saved with a task uses that task's values as the defaults, if the classes are the same and no
        other instruction or template is given. For the same classes and wording, a calibration stays too.

        Args:
            texts: Strings; or for several fields, dicts, tuples or lists of strings.
            labels: One string, number or boolean for each text, or a list of them; for generation, strings, dicts or
                lists of dicts.
            instruction: What the task is, in a sentence.
            template: How an example is written, such as "Review: {text}\\nSentiment: {label}".
            label_names: How labels are worded in the prompt. By default as given, with spaces for underscores.
            label_order: The labels from lowest to highest, for the reader, as an ordered pandas Categorical has them.
                Numbers need none: their order is used where the examples bear it out.
            list_labels: Whether the instruction lists the labels. By default, unless they fill half the window.
            kind: "classification", the default; "multi_label", the default if the labels are lists; "generation";
                or "spans", the default if they are lists of dicts with `start`, `end` and `label`.
            descriptions: A sentence on what a label means. A label that has one needs no example.
            schema: For answers that are dicts, a JSON Schema or a pydantic model. By default, it is inferred from them.
            unlabelled: Texts like those to be classified, which may be those very texts. A sample of them shows how
                common the classes are, and how real texts differ from the examples. They are never saved.
            off_topic: Texts that no class fits, which sharpen `in_scope`. They are saved with the examples.
            prior: How common the classes are in real texts: "balanced"; as in the "examples"; as estimated on the
                "unlabelled" texts; or a dict of shares. By default "unlabelled" if there are any, else "balanced".
            new_classes: Labels, or keys of `descriptions`, that are classes of their own though they look like others.

        Returns:
            This model.

        Example:
            >>> model.fit(["I was charged twice.", "The app crashes."], ["billing", "technical"])
        """
        options = TaskOptions(kind, instruction, template, label_names, list_labels, descriptions, schema, label_order)
        others = {"unlabelled": unlabelled, "off_topic": off_topic, "prior": prior}
        task = self._learner.task(texts, labels, options, **others, new_classes=as_list(new_classes, "new_classes"))
        task = task.with_picked(self._picked | (self._predictor.task.picked if self._predictor else set()))
        task.check_label_names()
        task.warn_of_contradictions()
        fit, earlier = self._learner.fit(task), self._predictor
        if earlier and earlier.calibration and not task.is_like(earlier.task):
            self._predictor = None
            warnings.warn("This is another task than was calibrated, so it has no promise yet.", stacklevel=2)
        return self._refitted(fit)

    def add_examples(self, texts: Texts, labels: Iterable[Any], *, new_classes: Collection[Any] = ()) -> Self:
        """Append examples. A text that is an example already keeps its place, and takes the new label.

        The LM reads only what has changed, which with a new class is everything.

        Args:
            texts: As in `fit`.
            labels: Likewise. One that differs from a class only by case, spacing or a likely typo is refused.
            new_classes: Such labels that are meant as classes of their own.

        Returns:
            This model.

        Example:
            >>> model.add_examples(["My voucher was not taken off."], ["billing"])
        """
        fit = predictor_of(self)
        task = fit.task.corrected(texts, labels, as_list(new_classes, "new_classes")).with_picked(self._picked)
        task.warn_of_contradictions(start=len(fit.task))
        return self._refitted(self._learner.fit(task, fit.aggregator, fit))

    def suggest(self, texts: Texts, count: int = 16) -> list[int]:
        """Choose the next texts to label: those that cover the rest, and after a fit, those that are in doubt.

        A quarter are drawn at random. The model remembers which, so that `analysis.quality` goes by those alone. The
        first call reads a sample of 600 texts, and keeps their features in the disk cache.

        Args:
            texts: As in `fit`. Pass the same ones each time; examples, copies and near copies are passed over.
            count: How many.

        Returns:
            Indices into `texts`.

        Example:
            >>> model.suggest(texts, 4)
        """
        task, texts = self._predictor.task if self._predictor else None, as_list(texts, "texts")
        read = task.read_texts(texts) if task else read_texts(texts, tuple(field_names(texts)))
        suggestions = selection.suggest(self._learner, read, operator.index(count), task)
        self._picked |= {row_digest(read[row]) for row, is_random in suggestions if not is_random}
        return [row for row, _ in suggestions]

    def remove_examples(self, indices: Iterable[int]) -> Self:
        """Drop some examples. The rest keep their order.

        Args:
            indices: Positions in `examples_`.

        Returns:
            This model.

        Example:
            >>> model.remove_examples([0])
        """
        fit = predictor_of(self)
        removed = set(example_positions(indices, len(fit.task)))
        kept = [index for index in range(len(fit.task)) if index not in removed]
        task = fit.task.with_examples([fit.task.texts[i] for i in kept], [fit.task.labels[i] for i in kept])
        return self._refitted(self._learner.fit(task, fit.aggregator, fit))

    def predict(self, texts: Texts, *, abstain: bool = False) -> Any:
        """Label each text.

        Args:
            texts: As in `fit`.
            abstain: Give None where the confidence is under the threshold of `calibrate`.

        Returns:
            An array of labels; for a multi-label task, a list of lists. A text that is too long to be read whole
            gets None, and a warning says so.

        Example:
            >>> model.predict(["My card was declined."])
        """
        return self._predictions(texts, abstain=abstain).labels(self.classes_)

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Give each class's probability, assuming that some class fits.

        Args:
            texts: As in `fit`.

        Returns:
            [texts, classes], in the order of `classes_`. In a multi-label task, each label stands by itself. A text
            that is too long to be read whole has NaN.

        Example:
            >>> model.predict_proba(["My card was declined."])
        """
        return self._predictions(texts).probabilities

    def in_scope(self, texts: Texts) -> np.ndarray:
        """Detect out-of-distribution texts.

        Args:
            texts: As in `fit`.

        Returns:
            [texts] The probability that any class fits.

        Example:
            >>> model.in_scope(["Will it rain tomorrow?"])
        """
        check_has_scope(predictor_of(self, *LABELLING).aggregator, "in_scope")
        return np.asarray(self._predictions(texts, scope=True).scope)

    def calibrate(
        self, texts: Texts, labels: Iterable[Any], precision: float = 0.95, *, plot: drawing.Target = None
    ) -> float:
        """Set the threshold of `predict(abstain=True)`.

        With 90% confidence, at least `precision` of those answers are right. The rows are kept with the examples.

        Args:
            texts: A random sample of real traffic, apart from the examples.
            labels: Their labels, with None where no class fits.
            precision: The share of the answers that must be right.
            plot: A picture file for precision against the share answered.

        Returns:
            The share of texts that will be answered.

        Example:
            >>> model.calibrate(texts, labels, precision=0.9)
        """
        fit = predictor_of(self, *LABELLING)
        rows = CalibrationSet.read(fit.task, texts, labels, precision, self._learner.training.rows | self._picked)
        drawing.check(plot)
        fit = self._learner.calibrated(fit, rows)
        threshold = fit.abstention_threshold(plot)
        assert threshold is not None
        self._predictor = fit
        return threshold.answered

    def generate(self, texts: Texts, max_new_tokens: int | None = None, *, return_confidence: bool = False) -> Any:
        """Write an answer for each text, by greedy decoding.

        A warning names the answers that ran out of tokens. Such a string is cut short, and such a dict is None.
        So is the answer to a text that is too long to be read whole.

        Args:
            texts: As in `fit`.
            max_new_tokens: By default, an answer goes on until it ends, repeats itself, or fills the LM's window.
            return_confidence: Give a pair: the answers, and an array with the LM's probability of each.

        Returns:
            A list of strings, or of dicts if the examples' answers are.

        Example:
            >>> model.fit(["hot", "early"], ["cold", "late"], kind="generation").generate(["heavy"], 8)
        """
        predictions = predictor_of(self, "generation").predict(texts, max_new_tokens=max_new_tokens)
        assert predictions.answers is not None and predictions.finished is not None
        warn_of_errors(predictions.errors, len(predictions))
        warn_of_unfinished(predictions.finished, predictions.errors, max_new_tokens)
        return (list(predictions.answers), predictions.confidence) if return_confidence else list(predictions.answers)

    def extract(self, texts: Texts) -> list[list[dict[str, Any]] | None]:
        """Find the spans in each text. For a model that answers in JSON, those are the values that it copies.

        Args:
            texts: Strings of any length.

        Returns:
            For each text, a list of dicts with `start`, `end`, `text`, `label` and `score`, the chance that the span is
            exactly right. `text[start:end]` is always the span's text.

        Example:
            >>> model.fit(["Fly to Oslo."], [[{"start": 7, "end": 11, "label": "city"}]]).extract(["Fly to Rome."])
        """
        predictor, texts = predictor_of(self, "spans", "generation"), as_list(texts, "texts")
        if predictor.extractor is None:
            raise ValueError("No field of this model's answers is always a part of its text. Call generate.")
        predictions = predictor.predict(texts)
        assert predictions.spans is not None
        warn_of_errors(predictions.errors, len(predictions))
        given = read_texts(texts, predictor.task.template.fields, verbatim=True)
        return [
            spans and moved_spans("\n".join(read), "\n".join(text), spans)
            for read, text, spans in zip(predictor.task.read_texts(texts), given, predictions.spans, strict=True)
        ]

    def distill(self, texts: Texts, *, answers: int = distillation.ANSWERS, fine_tune: bool = True) -> Student:
        """Teach a student that is fifty to thousands of times as fast, and needs no LM.

        The LM's answers are kept in the disk cache, so the same call resumes after an interruption.

        Args:
            texts: Unlabelled texts like those to be classified; thousands, if you have them.
            answers: The most that the LM is asked. It stops earlier if agreement levels off.
            fine_tune: Whether to fine-tune the default encoder, which is slower, where a linear model is far behind.

        Returns:
            A `Student`. It prints its agreement with this model on held-out texts, which is `agreement_`.

        Example:
            >>> model.distill(texts).predict(["My card was declined."])
        """
        fit = predictor_of(self, *LABELLING)
        pool, teacher = distillation.pool_of(fit.task.read_texts(texts)), distillation.teacher_of(self._learner, fit)
        return Student(distillation.distill(teacher, self._learner, pool, operator.index(answers), fine_tune))

    def latents(
        self,
        texts: Texts,
        layers: Iterable[int] | None = None,
        *,
        last_tokens: int | None = None,
        site: Site | None = None,
    ) -> np.ndarray:
        """Read the residual stream of each text after each example alone.

        Args:
            texts: As in `fit`.
            layers: Blocks, counted from 0. By default, all.
            last_tokens: How many of the prompt's final tokens. By default the aggregator's, or else 2.
            site: "block" or "post_attention". By default the aggregator's, or else "block".

        Returns:
            [texts, examples, layers, last_tokens, hidden] in float32, with the examples in the caller's order.

        Example:
            >>> model.latents(["My card was declined."], layers=[2])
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
        """Show the exact prompts for a text.

        Args:
            text: One text, as in `fit`.

        Returns:
            `{"zero_shot": prompt, "one_shot": [a prompt for each example]}`.

        Example:
            >>> print(model.prompts("My card was declined.")["zero_shot"])
        """
        return predictor_of(self, *LABELLING, "generation").prompts(text)

    def __sklearn_clone__(self) -> Self:
        return self  # as an estimator's parameter it is only read, and a copy of the LM could fill the memory

    def _predictions(self, texts: Any, **wanted: Any) -> Predictions:
        predictions = predictor_of(self, *LABELLING).predict(texts, **wanted)
        warn_of_errors(predictions.errors, len(predictions))
        return predictions

    def _refitted(self, fit: LMPredictor) -> Self:
        calibration = self._predictor.calibration if self._predictor else None
        self._predictor = self._learner.calibrated(fit, calibration and calibration.without_threshold())
        return self


# The layers above reach into a model through these alone.


def learner_of(model: AutoBatchICL) -> Learner:
    return model._learner


def with_learner(model: Model, learner: Learner) -> Model:
    other = copy.copy(model)
    other._learner, other._predictor = learner, None
    return other


def predictor_of(model: AutoBatchICL, *kinds: Kind) -> LMPredictor:
    if (fit := model._predictor) is None:
        raise NotFittedError("This model has no examples yet. Call fit(texts, labels) first.")
    if kinds and fit.task.kind.name not in kinds:
        if fit.task.kind.multilabel and "classification" in kinds:
            raise NotFittedError("This needs a task with one label for each text, and the model's has several.")
        method = fit.task.kind.method
        raise NotFittedError(f"This model is fitted for {fit.task.kind}. Call {method}, or fit with kind={kinds[0]!r}.")
    return fit
