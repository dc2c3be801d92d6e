"""The base class of the training modules, with the start, the optimiser, the measures and the result."""

import copy
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import HalfPrecision, Precision
from pydantic import TypeAdapter
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import write_aggregator
from batchicl.aggregators.choice import build_named
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.options import DEFAULT_MODEL, takes_default_encoder
from batchicl.pretrained.load import find_default_encoder
from batchicl.pretrained.save import write_trained_rows
from batchicl.saved.folder import SavedFolder
from batchicl.saved.schema import TrainingRecord
from batchicl.saved.writing import save
from batchicl.task.inputs import WrongTypeError
from batchicl.task.spec import TaskSpec
from batchicl.utils import autocast
from batchicl.utils.hashing import row_digest
from batchicl.utils.location import ADAPTER_WEIGHTS, Location
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.encoder import SentenceEncoder

# Every module logs its validation loss under this name, which checkpoints and early stopping watch.
LOSS = "validation/log_loss"
# The learning rate rises during this share of the steps. It is a rough choice, not tuned.
WARM_UP_SHARE = 0.1
# A shorter run takes the start of a schedule of this length, since a warm-up needs at least two steps.
MIN_SCHEDULE_STEPS = 20
# A model that is loaded by name has the class that users know. That class lies above training, which needs none of its
# additions to `LMModel`, so it is looked up by its public name.
MODEL_CLASS = "batchicl:AutoBatchICL"
_WORDING: TypeAdapter[TaskSpec | None] = TypeAdapter(TaskSpec | None)

Measures = dict[str, np.ndarray]
"""Each named measure has a value for each held-out row or episode. The first two decide whether training helped."""


class AggregatorModule(LightningModule):
    """A module that trains an aggregator, with one episode in each batch.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of the LM that the result is for.
        start_from: A saved folder or Hub repo whose aggregator is fine-tuned, or "shipped" for the library's. Without
            it, training starts from the aggregator of an `AutoBatchICL`, and otherwise from initial weights.
        options: The aggregator's options.
        learning_rate: The peak of a one-cycle schedule.
        weight_decay: The weight decay of AdamW.
        default_encoder: Whether training on the rows of one task uses the sentence encoder that `fit` would take.
    """

    data_class: ClassVar[type[LightningDataModule]] = LightningDataModule
    """The module trains on the batches of this class of data module."""
    aggregator: Aggregator
    keeps_best_epoch = True
    """This says whether the epoch of least validation loss is a better result than the last epoch."""

    def __init__(
        self,
        base_model: str | LMModel = DEFAULT_MODEL,
        start_from: str | None = None,
        options: dict[str, Any] | None = None,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        default_encoder: bool = True,
    ) -> None:
        super().__init__()
        self.given_model = base_model if isinstance(base_model, LMModel) else None
        """This is the caller's model, which is only ever read, or None if the LM was given by its name."""
        self.base_model = _name_of(base_model)
        self.start_from = start_from
        if self.given_model is not None:
            if start_from not in (None, "shipped"):
                raise ValueError("A model is its own start, so leave out start_from, and load that one as the model.")
            self.start_from = "shipped"  # for an aggregator that the model does not have
        self._model = self.given_model
        self._encoders: dict[Location, SentenceEncoder] = {}
        self.options = options or {}
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.default_encoder = default_encoder
        self.strict_loading = False  # Checkpoints leave out the frozen LM.
        # For each measure, the last validation left an array for each episode, with a value for each query.
        self._measured: dict[str, list[np.ndarray]] = {}

        # The result has these, beside its weights.
        self.wording, self.rows_of_start = self._task_of_start()
        self._new_rows: set[str] = set()
        self.figures: TrainingRecord | None = None
        """The command puts the figures of its run here, for the model card."""

    def _task_of_start(self) -> tuple[TaskSpec | None, frozenset[str]]:
        """Return the start's wording, and the digests of the rows that it was trained on."""
        model = self.given_model
        if model is not None:
            wording = model.predictor_.task.saved_spec() if model.is_fitted else model.saved_spec
            return wording, model.trained_rows
        start = self.saved_start()
        return (start.config.task, start.trained_rows) if start else (None, frozenset())

    @property
    def data(self) -> Any:
        """Return the trainer's data module, or None if the trainer was given plain data loaders."""
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def saved_start(self) -> SavedFolder | None:
        """Return the saved model that training starts from, or None for the shipped or the initial weights."""
        if self.start_from in (None, "shipped"):
            return None
        return SavedFolder.find(Location(str(self.start_from)).resolve())

    def refuse_start_with_adapter(self) -> None:
        """Raise an error if the start has an adapter, which a module that leaves the LM alone would drop."""
        start = self.saved_start()
        if start and start.has(ADAPTER_WEIGHTS):
            raise ValueError(f"{start.location} has an adapter, which this config would drop. Use --config lora.")

    def given_aggregator(self) -> Aggregator | None:
        """Return the aggregator of the caller's model, or None if there is no model or it leaves the choice open."""
        model = self.given_model
        if model is None:
            return None
        if isinstance(model.aggregator, Aggregator):
            return model.aggregator
        if model.aggregator != "auto":
            return build_named(model.aggregator)
        return model.aggregator_ if model.is_fitted else None

    def build(self, cls: type[Aggregator]) -> Aggregator:
        """Build the aggregator to train, with the start's weights if there is a start."""
        given = self.given_aggregator()
        if given is not None and type(given) is cls:
            return self.copy_to_train(given)
        if self.start_from is None:
            return cls.untrained(**self.options)
        source = None if self.start_from == "shipped" else self.start_from
        return cls.from_pretrained(source, **self.options).train()

    def copy_to_train(self, aggregator: Aggregator) -> Aggregator:
        """Return a copy of the caller's aggregator in training mode, with the module's options."""
        if self.options:
            return aggregator.with_options(**self.options).train()
        return copy.deepcopy(aggregator).train()

    def frozen_model(self, encoder: Location | None = None) -> LMModel:
        """Return the model whose LM reads the data, with any given encoder. An LM is loaded on first use, and kept."""
        if self._model is None:
            device = self._trainer.strategy.root_device if self._trainer else None
            self._model = load_model(self.base_model, device=device)
        if self._model.engine.offers_int8:  # training is exact
            self._model = copy.copy(self._model)
            self._model.engine = self._model.engine.exact
        return self.with_encoder(self._model, encoder)

    def with_encoder(self, model: LMModel, encoder: Location | None) -> LMModel:
        """Return an unfitted model on the same LM, which consults this sentence encoder if one is given."""
        other = model.with_aggregator("auto")
        if encoder:
            loaded = self.load_encoder(encoder, model.engine.backbone.device)
            other.engine = model.engine.with_encoder(loaded)
        return other

    def load_encoder(self, encoder: Location, device: torch.device) -> SentenceEncoder:
        """Return a sentence encoder, which is loaded only once."""
        if encoder not in self._encoders:
            self._encoders[encoder] = SentenceEncoder(encoder, device)
        return self._encoders[encoder]

    def encoder(self) -> Location | None:
        """Return the sentence encoder that the result keeps, if it has one."""
        return self.encoder_for(None)

    def encoder_for(self, task: TaskData | None) -> Location | None:
        """Return the start's sentence encoder, or else the default encoder if `fit` would take it for `task`.

        The caller's model has its own encoders, so it gets none.
        """
        if self.given_model is not None:
            return None
        start = self.saved_start()
        if start and start.config.encoder:
            return Location(start.config.encoder.name, start.config.encoder.revision).resolve()
        if task is None or not task.kind.has_classes or not self.default_encoder:
            return None
        default = find_default_encoder(Location(self.base_model), start)
        class_count = len(task.train.classes())
        field_count = len(task.train.texts[0])
        if default and takes_default_encoder(class_count, field_count):
            return default.resolve()
        return None

    def setup(self, stage: str) -> None:
        if stage == "fit" and hasattr(self.data, "trained_rows"):  # Users' own data modules do not say what they hold.
            self.wording = self.data.wording_to_save()
            self._new_rows.update(row_digest(text.values()) for text in self.data.trained_rows().texts)

        # For "bf16-true" and "16-true", Lightning would also round the trained weights, the episodes and every sum.
        plugin = self.trainer.precision_plugin
        if isinstance(plugin, HalfPrecision):
            self.cast_frozen(torch.bfloat16 if plugin.precision == "bf16-true" else torch.float16)
            self.trainer.strategy.precision_plugin = Precision()

    def cast_frozen(self, dtype: torch.dtype) -> None:
        """Convert the LM's frozen weights, if the module has an LM."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups of weights, each with its peak learning rate."""
        weights = [weight for weight in self.aggregator.parameters() if weight.requires_grad]
        return [{"params": weights, "lr": self.learning_rate}]

    def configure_optimizers(self) -> Any:
        groups = [group for group in self.parameter_groups() if group["params"]]
        optimizer = torch.optim.AdamW(groups, weight_decay=self.weight_decay, foreach=True)
        if math.isinf(self.trainer.estimated_stepping_batches):  # A run without an end has no cycle.
            return optimizer
        peaks = [group["lr"] for group in groups]
        steps = max(int(self.trainer.estimated_stepping_batches), MIN_SCHEDULE_STEPS)
        schedule = _OneCycle(optimizer, peaks, total_steps=steps, pct_start=WARM_UP_SHARE)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        # Lightning would train on after a checkpoint at which the run had stopped early.
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, EarlyStopping) and callback.stopped_epoch:
                self.trainer.should_stop = True

    def loss(self, episode: Any) -> Tensor:
        """Return the mean log loss of an episode's queries."""
        logits, targets = self(episode)
        return cross_entropy(logits, targets)

    @autocast.suspend()
    def training_step(self, episode: Any) -> Tensor:
        loss = self.loss(episode)
        self.log_training_loss(loss)
        return loss

    def log_training_loss(self, loss: Tensor, name: str = "log_loss") -> None:
        """Add a step's loss to the mean that is logged for the epoch."""
        self.log(f"train/{name}", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)

    def on_validation_start(self) -> None:
        self._measured = {}

    @autocast.suspend()
    def validation_step(self, episode: Any) -> None:
        logits, targets = self(episode)
        self.record(logits, targets)

    def record(self, logits: Tensor, targets: Tensor, prefix: str = "") -> None:
        """Log and keep a validation episode's log loss and accuracy, under names that start with `prefix`."""
        losses = cross_entropy(logits, targets, reduction="none")
        is_right = (logits.argmax(1) == targets).float()
        self.log(f"validation/{prefix}log_loss", losses.mean(), batch_size=1, sync_dist=True)
        self.log(f"validation/{prefix}accuracy", is_right.mean(), batch_size=1, sync_dist=True)
        in_words = re.sub("[_/]", " ", prefix)
        self._keep(f"{in_words}log loss", losses.cpu().numpy())
        self._keep(f"{in_words}accuracy", 100 * is_right.cpu().numpy())

    def record_spans(self, log_likelihoods: Tensor, found: Sequence[Any], wanted: Sequence[Any]) -> None:
        """Log and keep a validation episode's log loss and span F1. Each argument has an entry for each text."""
        right = sum(len(set(given) & set(true)) for given, true in zip(found, wanted, strict=True))
        total = sum(len(spans) for spans in [*found, *wanted])
        f1_percent = 100 * 2 * right / total if total else 100.0
        self.log(LOSS, -log_likelihoods.mean().to(self.device), batch_size=1, sync_dist=True)
        self._keep("log loss", -log_likelihoods.cpu().numpy())
        self._keep("span F1", np.array([f1_percent]))

    def _keep(self, measure: str, values: np.ndarray) -> None:
        self._measured.setdefault(measure, []).append(values)

    def last_measures(self) -> Measures:
        """Return the measures of each episode in the last validation, from all ranks."""
        means = {name: [values.mean() for values in episodes] for name, episodes in self._measured.items()}
        means_by_rank: list[Any] = [means] * self.trainer.world_size
        if len(means_by_rank) > 1:
            torch.distributed.all_gather_object(means_by_rank, means)
        return {name: np.concatenate([rank[name] for rank in means_by_rank]) for name in means}

    def measure_start(self) -> Measures:
        """Return the measures that training has to beat. Call it after a validation, before training."""
        return self.last_measures()

    def finish(self) -> Measures:
        """Fit whatever follows the last step, and return the result's measures. Call it after a last validation."""
        return self.last_measures()

    def trained_state(self) -> dict[str, Tensor]:
        """Return a copy of every tensor that training changes."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        return {
            name: tensor.clone()
            for name, tensor in self.state_dict().items()
            if name in trained or name.startswith("aggregator.")
        }

    def restore(self, start: dict[str, Tensor]) -> None:
        """Undo training, given the `trained_state` from before it."""
        self.load_state_dict(start, strict=False)
        self._new_rows = set()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()
        # Both are plain data, so that the checkpoint loads with `weights_only`.
        checkpoint["trained_rows"] = sorted(self._new_rows)
        checkpoint["wording"] = json.dumps(_WORDING.dump_python(self.wording), default=np.generic.item)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Loading is not strict, so a checkpoint of other weights would otherwise change nothing, without a word.
        mismatched = sorted(set(checkpoint["state_dict"]) ^ set(self.trained_state()))
        if mismatched:
            raise ValueError(
                f"The checkpoint is of another aggregator or adapter: only it or only this module has {mismatched[0]}."
            )
        self._new_rows.update(checkpoint.get("trained_rows", ()))
        if self._trainer is None or self._trainer.state.fn != "fit":  # A fit has taken the wording of its own data.
            self.wording = _WORDING.validate_python(json.loads(checkpoint.get("wording", "null")))

    def to_model(self) -> LMModel:
        """Return the result of training as an unfitted `AutoBatchICL`, which further training does not change.

        It has a copy of the aggregator and of any adapter, and shares the LM's other weights. After training on one
        task, it has that task's wording. It also knows which rows were trained on, so that `evaluate` leaves them out.

        Returns:
            A model to fit, evaluate, save or push.

        Example:
            >>> LMModule(model).to_model().fit(texts, labels)
        """
        return self.as_result(self.frozen_model())

    def as_result(self, model: LMModel) -> LMModel:
        """Return an unfitted model with the LM of `model`, and with all else that training gave."""
        aggregator = copy.deepcopy(self.aggregator).eval()
        rows = model.trained_rows | self.rows_of_start | self._new_rows
        if aggregator.state_dict():
            signature = identity.signature(model.engine.backbone)
            aggregator.note_training(model.base_model.model_copy(update=signature), rows)
        result = self.with_encoder(model, self.encoder()).with_aggregator(aggregator)
        result.saved_spec = self.wording
        result.trained_rows |= rows
        result.training = self.figures
        return result

    def write(self, folder: Path) -> Any:
        """Save the result to a folder. If the run did without the base model, the save names it without loading it."""
        if self._model is not None:
            self.to_model().save_pretrained(folder)
        else:
            save(folder, self._write_without_lm)

    def _write_without_lm(self, folder: Path) -> dict[str, Any]:
        """Write the result's files, and return its config's fields. This is a `saved.writing.Writer`."""
        write_trained_rows(folder, self.rows_of_start | self._new_rows)
        encoder = self.encoder()
        models = {"base_model": Location(self.base_model).record(), "encoder": encoder.record() if encoder else None}
        return write_aggregator(folder, self.aggregator) | models | {"task": self.wording, "training": self.figures}


class _OneCycle(OneCycleLR):
    """A one-cycle schedule that keeps its own length on resuming, so that a finished run can be made longer."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        length = {"total_steps": self.total_steps, "_schedule_phases": self._schedule_phases}
        super().load_state_dict(state_dict | length)


def load_model(name: str, **options: Any) -> LMModel:
    """Load a model for its LM and any adapter. The module supplies the aggregator, the encoder and the task."""
    only_the_lm = {"aggregator": "mean", "encoder": False, "saved_examples": False}
    return resolve_name(MODEL_CLASS).from_pretrained(name, **options | only_the_lm)


def _name_of(model: object) -> str:
    """Return the name of a model's LM, or the name that is given in place of a model."""
    if isinstance(model, LMModel):
        return model.engine.backbone.base.name_or_path
    if not isinstance(model, str | os.PathLike):
        raise WrongTypeError(
            f"Expected an AutoBatchICL or the name of an LM, not a {type(model).__name__}. To train with a loaded LM, "
            "pass AutoBatchICL(lm, tokenizer)."
        )
    return os.fspath(model)
