"""An LM that is ready to learn tasks. With `LMPredictor`, this is all that the layers above use of a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from batchicl.aggregators.base import Aggregator, check_choice, identity_of, named, resolve
from batchicl.format.folder import TOKENIZER, SavedFolder
from batchicl.format.location import is_hub_name
from batchicl.format.schema import CalibrationRecord, ModelRecord, TaskRecord
from batchicl.lm_predictor import LMPredictor, default_prior
from batchicl.options import ENCODER_TASKS, MULTILINGUAL_ENCODER, takes_default_encoder
from batchicl.prediction.calibration import CalibrationSet
from batchicl.saved.calibration import SavedCalibration
from batchicl.saved.examples import examples_file
from batchicl.saved.snapshot import Snapshot, snapshot
from batchicl.saved.source import Source
from batchicl.saved.state import State, usable_tensors
from batchicl.saved.training import Training
from batchicl.task.options import TaskOptions
from batchicl.task.prior import unequal_classes
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.hashing import package_digest
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder, fetch
from batchicl.wrappers.model.induction import induction_scores
from batchicl.wrappers.model.memory import in_smaller_batches


@dataclass(frozen=True)
class Learner:
    """Get a model's with `auto.learner_of`. `engine` is for this layer and those below."""

    engine: Engine
    aggregator: str | Aggregator = "auto"
    saved_task: TaskRecord | None = None
    """Its wording is the default."""
    saved_choices: dict[str, Any] = field(default_factory=dict)
    """What the aggregator had settled on for the saved examples."""
    saved_calibration: SavedCalibration | None = None
    training: Training = field(default_factory=Training)
    saved: SavedFolder | None = None
    """Where its state is."""

    def __post_init__(self) -> None:
        check_choice(self.aggregator)
        if isinstance(self.aggregator, Aggregator):
            identity.check_same(self.aggregator.saved_for, self.engine.backbone)

    @classmethod
    def load(cls, source: Source, aggregator: str | Aggregator = "auto") -> "Learner":
        """A saved model supplies its aggregator, unless one is given."""
        as_saved, options, training = aggregator == "auto", source.options, source.training()
        chosen = (source.aggregator() if as_saved else None) or aggregator
        is_named_reader = isinstance(aggregator, str) and aggregator.partition(":")[0] in ("auto", "reader")
        default_encoder = source.default_encoder() if is_named_reader else None
        encoder, loaded = None if default_encoder else source.encoder(), source.load()
        if default_encoder:
            fetch(default_encoder, options.progress)
        backbone = Backbone(loaded.lm, options.blocks, options.batch_tokens)
        engine = Engine(backbone, loaded.tokenizer, options.route, options.chat, options.progress)
        engine.origin, engine.suggested_dtype, engine.encoder = loaded.origin, loaded.suggested_dtype, encoder
        engine.default_encoder, engine.disk_cache = default_encoder, DiskCache(options.cache_dir, options.disk_cache)
        engine.has_base_tokenizer = not (source.saved and source.saved.has(TOKENIZER))
        choices, training = (source.choices(backbone), training) if as_saved else ({}, Training(rows=training.rows))
        return cls(engine, chosen, source.saved_task, choices, source.calibration_on(backbone), training, source.saved)

    @property
    def progress(self) -> bool:
        return self.engine.progress

    @property
    def has_parallel_context(self) -> bool:
        return self.engine.why_not_parallel is None

    def frozen(self) -> "Learner":
        """As it was before any training: the same LM with no adapter, and the default aggregator."""
        return Learner(self.engine.without_adapter(), saved_task=self.saved_task)

    def with_aggregator(self, aggregator: str | Aggregator) -> "Learner":
        """The figures of a training run hold only for the aggregator that it gave."""
        training = self.training if aggregator is self.aggregator else Training(rows=self.training.rows)
        return replace(self, aggregator=aggregator, training=training)

    def base_model(self) -> ModelRecord:
        """By its name alone: a path would tell of the user's machine."""
        record = self.engine.origin.record()
        return record if is_hub_name(record.name) else ModelRecord(name="a local folder", revision=None)

    def about(self) -> dict[str, Any]:
        """How the LM runs, for a report."""
        backbone = self.engine.backbone
        where = {
            "model": backbone.base.config.name_or_path,
            "dtype": f"torch.{backbone.dtype_name}",
            "device": backbone.device.type,
        }
        where["encoder"] = self.engine.encoder and self.engine.encoder.origin.name
        if default := self.engine.default_encoder:
            where["encoder"] = f"{default}, {ENCODER_TASKS}"
        chat = self.engine.chat and (self.engine.is_chat_stated or "except for the reader")
        return where | {"route": self.engine.choice[0], "chat": chat, "window": backbone.window}

    def identity(self, task: Task | None = None, aggregator: Aggregator | None = None) -> dict[str, Any]:
        """All that answers depend on, by names that the user knows. Without a task, all about the LM.

        A saved state, a promise's threshold and an unfinished job each hold only while their part of it is the same.
        """
        if task is None:
            return self.engine.identity()
        aggregator = aggregator or resolve(self.aggregator, task.kind)
        of_task = task.with_prior(default_prior(task, aggregator)).identity()
        of_code = {"the aggregator": identity_of(aggregator), "the version of batchicl": package_digest()}
        return self.engine_for(task, aggregator).identity() | of_task | of_code

    def engine_for(self, task: Task, aggregator: Aggregator) -> Engine:
        """With the prompts and the encoder that suit them."""
        engine = self.engine.with_plain_prompts if aggregator.prefers_plain_prompts else self.engine
        if not aggregator.uses_encoder:
            return engine
        if takes_default_encoder(len(task.classes), len(task.template.fields)):
            engine = engine.with_default_encoder
        if engine.encoder and not engine.encoder.can_read([task.texts[at] for at in task.content_order()]):
            engine.warn_once(
                f"The encoder {engine.encoder.origin} is not used, since it does not know the examples' script. For "
                f"a better in_scope, pass encoder={MULTILINGUAL_ENCODER!r} (--encoder)."
            )
            return engine.without_encoder
        return engine

    def induction_scores(self, seed: int) -> Tensor:
        return induction_scores(self.engine.backbone, seed)

    def token_embeddings(self) -> tuple[Tokenizer, np.ndarray]:
        """A copy of the tokenizer, and the input embeddings [its vocabulary, width]."""
        if (backend := getattr(self.engine.tokenizer.original, "backend_tokenizer", None)) is None:
            raise ValueError("A student needs a fast tokenizer, and this LM has none.")
        tokenizer, backbone = Tokenizer.from_str(backend.to_str()), self.engine.backbone
        tokenizer.no_padding()
        tokenizer.no_truncation()
        layer = backbone.base.get_input_embeddings()
        tokens = torch.arange(tokenizer.get_vocab_size(), device=backbone.device).clamp_max(len(layer.weight) - 1)
        with torch.no_grad(), backbone.borrowed():  # called, since its weights may be offloaded or adapted
            return tokenizer, layer(tokens).float().cpu().numpy()

    def default_encoder(self, texts: Sequence[Fields]) -> SentenceEncoder | None:
        encoder = self.engine.with_default_encoder.encoder if self.engine.default_encoder else None
        return encoder if encoder and encoder.can_read(texts) else None

    def task(self, texts: Any, labels: Any, options: TaskOptions, **others: Any) -> Task:
        return Task(texts, labels, options, self.saved_task, self.engine.warn_once, **others)

    def bind(self, task: Task, passages: bool, whole_texts: bool = True) -> BoundTask:
        """The task as the reader would be given it, for those who need only its prompts."""
        return BoundTask(self.engine, task.as_support(passages), whole_texts)

    @torch.no_grad()
    def fit(
        self, task: Task, aggregator: Aggregator | None = None, earlier: LMPredictor | dict[str, Tensor] | None = None
    ) -> LMPredictor:
        chosen = resolve(aggregator or self.aggregator, task.kind, task.extras).eval()
        if not (chosen.is_trained or chosen.was_saved):
            raise ValueError(
                f"This {type(chosen).__name__} has no trained weights. Train them with batchicl train and load the "
                "result, or choose an aggregator that needs none, such as 'auto' or 'mean'."
            )
        if not chosen.is_trained:
            self.engine.warn_once(f"This {type(chosen).__name__} has its initial weights: training taught it nothing.")
        undecided = task.prior is None and default_prior(task, chosen) == "balanced"
        if undecided and (remark := unequal_classes(task.sizes())):
            self.engine.warn_once(remark, topic="unequal classes")
        engine = self.engine_for(task, chosen)
        predictor = in_smaller_batches(engine.backbone, lambda: LMPredictor(engine, chosen, task, earlier))
        if predictor is None:
            raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
        return predictor

    def fit_saved(self, task: Task) -> LMPredictor:
        """On other hardware, rounding could tip a choice such as the layer, so the saved ones are kept."""
        engine = self.engine_for(task, resolve(self.aggregator, task.kind))
        predictor = self.fit(task, earlier=usable_tensors(self.saved, engine) if self.saved else None)
        if self.saved_choices and predictor.aggregator.choices(predictor.state) != self.saved_choices:
            predictor = self.fit(task, predictor.aggregator.with_options(**self.saved_choices), predictor)
        return predictor

    def calibration_for(self, task: Task) -> CalibrationSet | None:
        """The saved one. It has a threshold only if that was set for just this LM, aggregator and task."""
        return self.saved_calibration.for_model(self.identity(task)) if self.saved_calibration else None

    def calibrated(self, predictor: LMPredictor, calibration: CalibrationSet | None) -> LMPredictor:
        return predictor.with_calibration(calibration, self.training.rows)

    def snapshot(self, predictor: LMPredictor | None, include_examples: bool, include_state: bool) -> Snapshot:
        training, choice = self.training if include_examples else Training(self.training.figures), self.aggregator
        if predictor is None:
            aggregator = choice if isinstance(choice, Aggregator) else None if choice == "auto" else named(choice)
            bare = snapshot(self.engine, aggregator, task=self.saved_task, training=training)
            if self.engine.is_chat_stated:
                return bare
            return replace(bare, settings=bare.settings.model_copy(update={"chat": None}))  # the task decides
        choices, engine = predictor.aggregator.choices(predictor.state), predictor.lm.engine
        bare = snapshot(engine, predictor.aggregator, choices=choices, task=predictor.task.record(), training=training)
        if not include_examples:
            return bare
        summary, tensors = predictor.unlabelled_summary, predictor.lm.as_tensors() if include_state else {}
        examples = examples_file(predictor.task, bool(summary), self._calibration_record(predictor))
        state = State.of(engine, tensors) if tensors else None
        return replace(bare, examples=examples, state=state, unlabelled_summary=summary)

    def _calibration_record(self, predictor: LMPredictor) -> CalibrationRecord | None:
        """A promise that cannot be kept is saved without a threshold, so that whoever loads it is refused as well."""
        identity = None
        with suppress(ValueError):
            if predictor.abstention_threshold():
                identity = self.identity(predictor.task, predictor.aggregator)
        return SavedCalibration(predictor.calibration, identity).record() if predictor.calibration else None
