"""`LMModel`, the library's model: an LM, an aggregator, and the task that they have learned."""

import copy
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch

from batchicl.aggregators.base import Aggregator, restore_aggregator, write_aggregator
from batchicl.aggregators.choice import build_named, check_choice, import_choice, resolve, rows_that_trained
from batchicl.lm_latents import LatentCalls
from batchicl.lm_predictor import fit_predictor
from batchicl.lm_setup import identify
from batchicl.options import NO_ENCODER, LoadOptions
from batchicl.prediction.model import Texts
from batchicl.prediction.predictor import Predictor
from batchicl.pretrained.load import (
    find_base,
    find_default_encoder,
    load_encoder,
    load_lm,
    offer_int8,
)
from batchicl.pretrained.renaming import ModelRenaming
from batchicl.pretrained.restore import fit_from_save
from batchicl.pretrained.save import write_engine, write_examples, write_trained_rows
from batchicl.saved import writing
from batchicl.saved.folder import SavedFolder, locate
from batchicl.saved.schema import TrainingRecord
from batchicl.task.inputs import (
    WrongTypeError,
    as_list,
    example_positions,
    read_texts,
    warn_of_errors,
    warn_of_unfinished,
)
from batchicl.task.kinds import LABELLING
from batchicl.task.levels import warn_of_short_paths
from batchicl.task.markers import warn_of_markers
from batchicl.task.prior import Prior
from batchicl.task.renaming import Renaming
from batchicl.task.span_counting import moved_spans
from batchicl.task.spec import Kind, TaskSpec
from batchicl.task.task import Example, Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import READING_TIME
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.location import Location, ModelRecord
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import int8, loading
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder, fetch
from batchicl.wrappers.model.identity import check_same

_ENGINE_OPTIONS = ("route", "chat", "batch_tokens", "blocks", "progress", "cache_dir", "disk_cache")


class LMModel(LatentCalls):
    """A causal LM and an aggregator, which learn a task from labelled examples, whatever their order.

    Users get it as `AutoBatchICL`, which adds the application's methods, and documents the constructor's arguments.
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
        super().__init__()
        self.lm = lm
        self.tokenizer = tokenizer
        self.engine = Engine(Backbone(lm, blocks, batch_tokens), tokenizer, route, chat, progress)
        self.engine.disk_cache = DiskCache(cache_dir, disk_cache)
        self.aggregator = self._checked(aggregator)
        if encoder and encoder not in NO_ENCODER:
            location = Location(os.fspath(encoder), cache_dir=cache_dir).resolve()
            self.engine.encoder = SentenceEncoder(location, self.engine.backbone.device)
        # A save supplies the default wording, and the record of the run that trained it.
        self.saved_spec: TaskSpec | None = None
        self.training: TrainingRecord | None = None
        self.trained_rows = rows_that_trained(aggregator)
        self._saved: SavedFolder | None = None
        self._has_saved_aggregator = False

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
        saved_examples: bool = True,
        base_model: Any = None,
        route: str = "auto",
        chat: bool | None = None,
        batch_tokens: int | None = None,
        blocks: str | None = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> Self:
        """Load an LM or a saved batchicl model. A saved one supplies its aggregator and settings as the defaults.

        Args:
            name: A Hub name or a folder.
            aggregator: An `Aggregator`, a name such as "mean" or "reader:zero_shot", "module:Class", or "auto".
            base_model: For a saved model, the LM to use in place of the one that the save names. It is a Hub name, a
                folder, or an LM that you have loaded yourself.
            **model_kwargs: Any keyword that is not among the loading options goes to transformers' `from_pretrained`,
                such as `quantization_config` or `attn_implementation`. A save remembers these keywords.

        Returns:
            A model. It is fitted if it was saved with its examples.

        Example:
            >>> model = AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-360M", device="cpu")
        """
        if isinstance(name, torch.nn.Module):
            raise WrongTypeError("This takes a name or a folder. For a loaded LM, call AutoBatchICL(lm, tokenizer).")
        check_choice(aggregator)
        options = LoadOptions(
            device=device,
            dtype=dtype,
            encoder=encoder,
            device_map=device_map,
            revision=revision,
            token=token,
            cache_dir=cache_dir,
            disk_cache=disk_cache,
            subfolder=subfolder,
            local_files_only=local_files_only,
            trust_remote_code=trust_remote_code,
            saved_wording=saved_wording,
            saved_examples=saved_examples,
            base_model=base_model,
            route=route,
            chat=chat,
            batch_tokens=batch_tokens,
            blocks=blocks,
            progress=progress,
            model_kwargs=model_kwargs or None,
        )
        location = locate(name, options)
        saved = name if isinstance(name, SavedFolder) else SavedFolder.find(location)
        base, options = find_base(location, saved, options)
        if saved:
            _ = saved.task, saved.trained_rows  # damage is reported before the LM is loaded

        # A save supplies the aggregator, unless the caller names another.
        has_saved_aggregator = aggregator == "auto" or (saved is not None and _names_saved_class(aggregator, saved))
        chosen = aggregator
        if saved and has_saved_aggregator:
            chosen = restore_aggregator(saved, trust_remote_code) or aggregator

        # Only the reader consults the default sentence encoder, and only if the caller names no other.
        is_named_reader = isinstance(aggregator, str) and aggregator.partition(":")[0] in ("auto", "reader")
        default_encoder = find_default_encoder(base, saved) if is_named_reader and encoder is None else None
        own_encoder = None if default_encoder else load_encoder(base, saved, options)

        loaded = load_lm(base, saved, options)
        if default_encoder:
            fetch(default_encoder, progress)
        settings = {key: getattr(options, key) for key in _ENGINE_OPTIONS}
        model = cls(loaded.lm, loaded.tokenizer, chosen, **settings)
        model.engine.take_loading_record(loaded)
        offer_int8(model.engine, saved, dtype)
        model.engine.encoder = own_encoder
        model.engine.default_encoder = default_encoder
        if saved:
            model._restore(saved, options, has_saved_aggregator)
        return model

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        include_examples: bool = True,
        include_state: bool = True,
        include_code: bool = True,
    ) -> None:
        """Save the aggregator, any adapter, and the fitted task. The base model is named, not copied.

        Args:
            folder: The folder to write to. An earlier save in it is replaced, and other files stay.
            include_examples: Whether to save the examples. With them go any calibration rows, and what the model
                learned from unlabelled texts. The unlabelled texts themselves are never saved.
            include_state: Whether to save the LM's features of the examples. They make loading quick, and may take
                100 MB.
            include_code: Whether to save the source of an aggregator of your own.

        Example:
            >>> model.save_pretrained("router")
        """
        writing.save(
            folder,
            partial(
                self._write, include_examples=include_examples, include_state=include_state, include_code=include_code
            ),
        )

    def push_to_hub(
        self,
        repo_id: str,
        *,
        include_examples: bool = False,
        include_state: bool = True,
        include_code: bool = True,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a batchicl model",
    ) -> str:
        """Upload what `save_pretrained` writes, in one commit.

        Args:
            repo_id: The repo's name, such as "your-name/router".
            include_examples: Whether to upload the examples too. By default they stay with you.
            include_state: Whether the LM's features of the examples go with those examples.
            include_code: Whether to upload the source of an aggregator of your own.
            private: A new repo is private, and examples go to no public one, unless this is False.
            token: Your Hub token. By default it is that of `hf auth login` or HF_TOKEN.
            commit_message: The message for the repo's history.

        Returns:
            The commit's URL.

        Example:
            >>> model.push_to_hub("your-name/router")  # doctest: +SKIP
        """
        write = partial(
            self._write, include_examples=include_examples, include_state=include_state, include_code=include_code
        )
        url = writing.push(repo_id, write, private, token, commit_message)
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
            aggregator: An `Aggregator`, or any name that `from_pretrained` takes.

        Returns:
            An unfitted model that shares this one's LM and settings.

        Example:
            >>> model.with_aggregator("mean").fit(texts, labels)
        """
        other = copy.copy(self)
        other.aggregator = self._checked(aggregator)
        other.trained_rows = self.trained_rows | rows_that_trained(aggregator)
        other._predictor = other._saved = None
        if aggregator is not self.aggregator:  # the figures of a run hold only for the aggregator that it gave
            other.training = None
        return other

    def without_training(self) -> Self:
        """Return an unfitted model with the default aggregator, on the same LM with no adapter."""
        other = self.with_aggregator("auto")
        other.engine = self.engine.without_adapter()
        other.trained_rows = frozenset()
        return other

    @property
    def device(self) -> torch.device:
        """The device that the LM runs on. If the LM is spread over several, this is the one that takes its input."""
        return self.engine.backbone.device

    @property
    def route(self) -> str:
        """The way that the LM is run: "packed" or "cached", which both encode each example once, or "plain"."""
        return self.engine.choice[0]

    @property
    def route_reason(self) -> str:
        """The reason that no faster route is taken."""
        return self.engine.choice[1]

    @property
    def progress(self) -> bool:
        """Whether long work shows a progress bar."""
        return self.engine.progress

    @property
    def disk_cache(self) -> DiskCache:
        """The place on disk for results that derive from the user's texts."""
        return self.engine.disk_cache

    @property
    def base_model(self) -> ModelRecord:
        """The name and the revision of the LM."""
        return self.engine.origin.record()

    @property
    def has_default_encoder(self) -> bool:
        """Whether the model may use the default sentence encoder. It may not if the caller chose another, or none."""
        return self.engine.default_encoder is not None

    @property
    def examples_(self) -> list[Example]:
        """The examples, in the caller's order, which `remove_examples` counts by.

        Each is a pair of its `text` and `label`. It also has a `weight`, and a `source`, which is "person" or the name
        of a teacher.
        """
        return self.predictor_.task.listed()

    @property
    def aggregator_(self) -> Aggregator:
        """The aggregator of the current fit."""
        return self.predictor_.aggregator

    @property
    def state_(self) -> Any:
        """The state that the aggregator's `fit` returned, such as `state_.layer` for `mean`."""
        return self.predictor_.state

    def fit(
        self,
        texts: Texts,
        labels: Iterable[Any],
        sample_weight: Iterable[float] | None = None,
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
        reading_time: float = READING_TIME,
        off_topic: Texts | None = None,
        prior: Prior | None = None,
        new_classes: Collection[Any] = (),
    ) -> Self:
        """Learn a task. If this fails, the previous fit stays usable.

        A model that was saved with a task uses that task's values as the defaults, if the classes are the same and no
        other instruction or template is given. For the same classes and wording, a calibration stays too.

        Args:
            texts: The examples' texts. Each is a string, or for several fields, a dict, tuple or list of strings.
            labels: Each text's label, as a string, number or boolean, or a list of several labels. For classes that
                form a tree, a DataFrame with a column for each level. For generation, each text's answer, as a string,
                a dict or a list of dicts.
            sample_weight: How much each example counts, where 1 is usual. An example of weight 0 is left out. Classes
                stay balanced, so to make a class likelier, use `prior`. The defaults for spans and generation heed only
                whether a weight is 0.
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
            unlabelled: Texts like those to be classified, which may be those very texts. From a sample of them, the
                reader learns where the classes lie. They are never saved.
            reading_time: About how many seconds the LM's device may spend on that sample. It has 128 to 2,000 texts.
            off_topic: Texts that no class fits, which sharpen `in_scope`. They are saved with the examples.
            prior: How common the classes are in real texts: "balanced"; as in the "examples"; as estimated on the
                "unlabelled" texts; or a dict of shares. By default "balanced", which finds rare classes best.
            new_classes: Labels, or keys of `descriptions`, that are classes of their own though they look like others.

        Returns:
            This model.

        Example:
            >>> model.fit(["I was charged twice.", "The app crashes."], ["billing", "technical"])
        """
        # Check the examples, and settle the task's kind, classes and wording.
        spec = TaskSpec(kind, instruction, template, label_names, list_labels, descriptions, schema, label_order)
        new_classes = as_list(new_classes, "new_classes")
        task = Task.parse(
            texts,
            labels,
            spec,
            self.saved_spec,
            self.engine.warn_once,
            new_classes=new_classes,
            unlabelled=unlabelled,
            off_topic=off_topic,
            prior=prior,
            reading_time=reading_time,
        )
        if sample_weight is not None:
            task = task.with_sample_weight(sample_weight)
        earlier = self._predictor
        task = task.with_picked(self._picked | (earlier.task.picked if earlier else set()))
        task.check_label_names()
        task.warn_of_contradictions()
        if task.kind.single_label:
            warn_of_markers(task.labels, new_classes)
            warn_of_short_paths(task.classes, task.spec.levels)

        # Let the aggregator read the examples through the LM.
        predictor = fit_predictor(self.engine, self.aggregator, task)

        # Calibration rows hold for the same question, but their threshold must be set again.
        if earlier and earlier.calibration:
            if task.is_like(earlier.task):
                predictor = predictor.with_calibration(earlier.calibration.without_threshold())
            else:
                warnings.warn("This is another task than was calibrated, so it has no threshold yet.", stacklevel=2)
        return self._keep(predictor)

    def fit_task(self, task: Task, cache: FeatureCache | None = None) -> Self:
        """Learn a `Task` that is parsed already. An unfitted model reuses what it can of the save that it came from."""
        if self._predictor:
            fit = super().fit_task(task, cache).predictor_
            fit.languages.check(fit.support.unlabelled)
            return self
        if self._saved and self._saved.task is not None:
            return self._keep(
                fit_from_save(self.engine, self.aggregator, task, self._saved, self._has_saved_aggregator)
            )
        return self._keep(fit_predictor(self.engine, self.aggregator, task))

    def identity(self, task: Task | None = None) -> dict[str, Any]:
        """Return all that the answers depend on, for the fitted task or for another. The latter needs no fit."""
        if task is None:
            return self.predictor_.identity()
        return identify(self.engine, resolve(self.aggregator, task.kind), task)

    def remove_examples(self, indices: Iterable[int]) -> Self:
        """Drop some examples. The rest keep their order.

        Args:
            indices: The examples' positions in `examples_`.

        Returns:
            This model.

        Example:
            >>> model.remove_examples([0])
        """
        fit = self.predictor_
        removed = set(example_positions(indices, len(fit.task)))
        kept = [index for index in range(len(fit.task)) if index not in removed]
        return self.fit_task(fit.task.take(kept))

    def rename_classes(self, renames: Mapping[Any, Any], *, new_classes: Collection[Any] = ()) -> Self:
        """Rename, merge or retire classes. If this fails, the model stays as it was.

        The examples, the wording, the prior, any calibration rows and what unlabelled texts have taught all follow.
        With the reader, the examples of a retired class become off-topic texts, and a warning says so.

        Args:
            renames: A dict from each class to its new name, or to None to retire it. Classes that get the same name
                are merged. All the changes happen at once, so two names can be swapped.
            new_classes: New names that are meant as classes of their own, although they look like other classes.

        Returns:
            This model.

        Example:
            >>> model.rename_classes({"billing": "orders", "shipping": "orders"})
        """
        fit = self.require(*LABELLING, "spans").predictor_
        task = fit.task
        calibration = fit.calibration
        known = list(dict.fromkeys([*task.classes, *(calibration.labels if calibration else ())]))
        renaming = Renaming.read(renames, known, as_list(new_classes, "new_classes"), bool(task.spec.levels))
        if not renaming.new_names:
            return self

        change = ModelRenaming(renaming, fit.aggregator)
        options = change.changed_options(task.saved_spec())
        aggregator = fit.aggregator.with_options(**options) if options else fit.aggregator
        renamed = fit.refit(change.of_task(task), aggregator)
        if remark := change.describe_retired(task):
            warnings.warn(remark, stacklevel=2)

        # A later `fit` starts from the aggregator and the saved wording, so they follow too.
        if options:
            self.aggregator = aggregator
        if self.saved_spec:
            self.saved_spec = change.of_spec(self.saved_spec)
        return self._keep(renamed.with_calibration(calibration and calibration.renamed(renaming)))

    def generate(self, texts: Texts, max_new_tokens: int | None = None, *, return_confidence: bool = False) -> Any:
        """Write an answer for each text, by greedy decoding.

        A warning names the answers that ran out of tokens. Such a string is cut short, and such a dict is None.
        So is the answer to a text that is too long to be read whole.

        Args:
            texts: The texts to answer, in the form that `fit` took.
            max_new_tokens: The most tokens in an answer. By default, an answer goes on until it ends, repeats itself,
                or fills the LM's window.
            return_confidence: Whether to return a pair: the answers, and an array with the LM's probability of each.

        Returns:
            A list of strings, or of dicts if the examples' answers are.

        Example:
            >>> model.fit(["hot", "early"], ["cold", "late"], kind="generation").generate(["heavy"], 8)
        """
        predictions = self.require("generation").predictor_.predict(texts, max_new_tokens=max_new_tokens)
        assert predictions.answers is not None and predictions.finished is not None
        warn_of_errors(predictions.errors, len(predictions))
        warn_of_unfinished(predictions.finished, predictions.errors, max_new_tokens)
        return (list(predictions.answers), predictions.confidence) if return_confidence else list(predictions.answers)

    def extract(self, texts: Texts) -> list[list[dict[str, Any]] | None]:
        """Find the spans in each text. For a model that answers in JSON, those are the values that it copies.

        Args:
            texts: The texts to search, which may have any length.

        Returns:
            For each text, a list of dicts with `start`, `end`, `text`, `label` and `score`, the chance that the span is
            exactly right. `text[start:end]` is always the span's text.

        Example:
            >>> model.fit(["Fly to Oslo."], [[{"start": 7, "end": 11, "label": "city"}]]).extract(["Fly to Rome."])
        """
        predictor = self.require("spans", "generation").predictor_
        texts = as_list(texts, "texts")
        if predictor.extractor is None:
            raise ValueError("No field of this model's answers is always a part of its text. Call generate.")
        predictions = predictor.predict(texts)
        assert predictions.spans is not None
        warn_of_errors(predictions.errors, len(predictions))
        given = read_texts(texts, predictor.task.template.fields, verbatim=True)
        read = predictor.task.read_texts(texts)
        # The model read each text in a tidied form, so its offsets are moved to the caller's string.
        return [
            moved_spans("\n".join(tidied), "\n".join(original), spans) if spans else spans
            for tidied, original, spans in zip(read, given, predictions.spans, strict=True)
        ]

    def sentence_encoder(self, texts: Sequence[Fields]) -> SentenceEncoder | None:
        """Return the model's own sentence encoder or the default one, if it knows the script of these texts."""
        return self.engine.encoder_for(texts)

    def free_lm(self) -> None:
        """Give up the LM's weights for good, to make room for other work. The model can then answer nothing."""
        self.engine.backbone.free_weights()

    def lm_identity(self) -> dict[str, Any]:
        """Return all about the LM that its latents depend on, whatever the task."""
        return self.engine.identity()

    def prompts(self, text: str | Mapping[str, Any] | Sequence[str], *, sequential: bool = False) -> dict[str, Any]:
        """Show the exact prompts for a text.

        Args:
            text: One text, in the form that `fit` took.
            sequential: Whether to add the prompt of `latents(context="sequential")`, under the key "sequential".

        Returns:
            `{"zero_shot": prompt, "one_shot": [a prompt for each example]}`.

        Example:
            >>> print(model.prompts("My card was declined.")["zero_shot"])
        """
        return self.require(*LABELLING, "generation").predictor_.prompts(text, sequential)

    def __sklearn_clone__(self) -> Self:
        return self  # as an estimator's parameter it is only read, and a copy of the LM could fill the memory

    def _checked(self, aggregator: str | Aggregator) -> str | Aggregator:
        check_choice(aggregator)
        if isinstance(aggregator, Aggregator):
            check_same(aggregator.saved_for, self.engine.backbone)
        return aggregator

    def _write(self, folder: Path, include_examples: bool, include_state: bool, include_code: bool) -> dict[str, Any]:
        """Write the model's files into a folder, and return its config's fields. This is a `saved.writing.Writer`."""
        if include_examples:
            write_trained_rows(folder, self.trained_rows)
        if self._predictor is None:
            # Unless the caller has said, the task decides whether prompts are chats.
            fields = write_engine(folder, self.engine, chat=self.engine.chat if self.engine.is_chat_stated else None)
            if self.aggregator != "auto":
                aggregator = build_named(self.aggregator) if isinstance(self.aggregator, str) else self.aggregator
                fields |= write_aggregator(folder, aggregator, include_code=include_code)
            return fields | {"task": self.saved_spec, "training": self.training}
        fit = self.predictor_
        fields = write_aggregator(folder, fit.aggregator, fit.choices, include_code)
        fields |= write_engine(folder, fit.lm.engine) | {"task": fit.task.saved_spec(), "training": self.training}
        return fields | (write_examples(folder, fit, include_state) if include_examples else {})

    def _restore(self, saved: SavedFolder, options: LoadOptions, has_saved_aggregator: bool) -> None:
        """Take over what a save knows, and fit its examples if it has any."""
        self._saved = saved
        self._has_saved_aggregator = has_saved_aggregator
        self.saved_spec = saved.config.task if options.saved_wording else None
        self.trained_rows |= saved.trained_rows
        self.training = saved.config.training if has_saved_aggregator else None
        if saved.task is not None and options.saved_examples:
            self.fit_task(saved.task)

    def _keep(self, fit: Predictor) -> Self:
        """Make a finished fit the model's own. Until here, a failure leaves the previous fit in place."""
        fit.trained_rows = self.trained_rows
        fit.languages.check(fit.support.unlabelled)
        self._predictor = fit
        return self


def aggregator_for(
    task: Task, choice: str | Aggregator, saved: SavedFolder | None, trust_remote_code: bool
) -> Aggregator:
    """Return the aggregator that a model would use for a task, or raise if it cannot serve it. No LM is loaded."""
    restored = restore_aggregator(saved, trust_remote_code) if saved and choice == "auto" else None
    return resolve(restored or choice, task.kind, task.extras)


def renaming_for(
    task: Task, choice: str | Aggregator, saved: SavedFolder | None, renaming: Renaming, trust_remote_code: bool
) -> ModelRenaming:
    """Return what applies a renaming to the task and the save of a model that is not loaded yet."""
    return ModelRenaming(renaming, aggregator_for(task, choice, saved, trust_remote_code))


def _names_saved_class(choice: str | Aggregator, saved: SavedFolder) -> bool:
    """Tell whether the choice is "module:Class" for the saved aggregator, which then keeps its weights."""
    name = saved.config.aggregator.name if saved.config.aggregator else None
    return isinstance(choice, str) and choice != name and import_choice(choice) == name


def int8_saves_time(options: LoadOptions) -> bool:
    """Tell whether int8 is the quicker arithmetic on the device on which these options would load an LM."""
    return int8.saves_time(loading.device_for(options))
