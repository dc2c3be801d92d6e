"""The base class of the training modules, with the optimiser, the measures and small checkpoints."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import write_aggregator
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL, takes_default_encoder
from batchicl.pretrained.load import find_default_encoder
from batchicl.saved.folder import SavedFolder
from batchicl.utils import autocast
from batchicl.utils.location import ADAPTER_WEIGHTS, Location

# Every module logs its validation loss under this name, which checkpoints and early stopping watch.
LOSS = "validation/log_loss"
# The learning rate rises during this share of the steps. It is a rough choice, not tuned.
WARM_UP_SHARE = 0.1
# A shorter run takes the start of a schedule of this length, since a warm-up needs at least two steps.
MIN_SCHEDULE_STEPS = 20

Measures = dict[str, np.ndarray]
"""Each named measure has a value for each held-out row or episode. The first two decide whether training helped."""


class AggregatorModule(LightningModule):
    """A module that trains an aggregator, with one episode in each batch.

    Args:
        base_model: The LM that the result is for.
        start_from: A saved folder or Hub repo whose aggregator is fine-tuned, or "shipped" for the library's.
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
        base_model: str = DEFAULT_MODEL,
        start_from: str | None = None,
        options: dict[str, Any] | None = None,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        default_encoder: bool = True,
    ) -> None:
        super().__init__()
        self.base_model = base_model
        self.start_from = start_from
        self.options = options or {}
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.default_encoder = default_encoder
        self.strict_loading = False  # Checkpoints leave out the frozen LM.
        # For each measure, the last validation left an array for each episode, with a value for each query.
        self._measured: dict[str, list[np.ndarray]] = {}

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

    def build(self, cls: type[Aggregator]) -> Aggregator:
        """Build the aggregator to train, with the start's weights if there is a start."""
        if self.start_from is None:
            return cls.untrained(**self.options)
        source = None if self.start_from == "shipped" else self.start_from
        return cls.from_pretrained(source, **self.options).train()

    def encoder(self) -> Location | None:
        """Return the sentence encoder that the result keeps, if it has one."""
        return self.encoder_for(None)

    def encoder_for(self, task: TaskData | None) -> Location | None:
        """Return the start's sentence encoder, or else the default encoder if `fit` would take it for `task`."""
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
        peaks = [group["lr"] for group in groups]
        steps = max(int(self.trainer.estimated_stepping_batches), MIN_SCHEDULE_STEPS)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps, pct_start=WARM_UP_SHARE)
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

    def log_training_loss(self, loss: Tensor) -> None:
        """Add a step's loss to the mean that is logged for the epoch."""
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)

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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the result's files, and return their part of the saved config, as a `saved.writing.Writer` does."""
        encoder = self.encoder()
        encoder_record = encoder.other(encoder.name).record() if encoder else None
        models = {"base_model": Location(self.base_model).record(), "encoder": encoder_record}
        return write_aggregator(folder, self.aggregator) | models
