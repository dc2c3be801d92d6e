"""What every training module does: the optimiser, the measures, small checkpoints and the result."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators import Aggregator
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL, takes_default_encoder
from batchicl.pretrained.load import find_default_encoder
from batchicl.pretrained.save import write_aggregator
from batchicl.saved.folder import SavedFolder
from batchicl.utils import autocast
from batchicl.utils.location import Location

LOSS = "validation/log_loss"
Measures = dict[str, np.ndarray]
"""A value for each held-out row or episode. The first two measures decide whether training helped."""


class AggregatorModule(LightningModule):
    """Trains an aggregator, one episode a batch.

    Args:
        base_model: The LM that the result is for.
        start_from: A saved folder or Hub repo whose aggregator is fine-tuned, or "shipped" for the library's.
        options: The aggregator's options.
        learning_rate: The peak of a one-cycle schedule.
        weight_decay: As in AdamW.
        default_encoder: Whether a lone task gets the sentence encoder that `fit` would take.
    """

    aggregator: Aggregator
    keeps_best_epoch = True
    lone_task: TaskData | None = None
    """See `TaskModule`."""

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
        self.strict_loading = False  # checkpoints leave out the frozen LM
        self._measured: dict[str, list[np.ndarray]] = {}

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def write(self, folder: Path) -> dict[str, Any]:
        """The result of training. See `saved.writing.Writer`."""
        encoder = found.other(found.name).record() if (found := self.encoder()) else None
        return write_aggregator(folder, self.aggregator) | {
            "base_model": Location(self.base_model).record(),
            "encoder": encoder,
        }

    def trained_state(self) -> dict[str, Tensor]:
        """A copy of all that training changes."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        return {k: v.clone() for k, v in self.state_dict().items() if k in trained or k.startswith("aggregator.")}

    def restore(self, start: dict[str, Tensor]) -> None:
        self.load_state_dict(start, strict=False)

    def measure(self, trained: bool) -> Measures:
        """Of each episode in the last validation, on all ranks."""
        means = {name: [part.mean() for part in parts] for name, parts in self._measured.items()}
        ranks: list[Any] = [means] * self.trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, means)
        return {name: np.concatenate([rank[name] for rank in ranks]) for name in means}

    def saved_start(self) -> SavedFolder | None:
        return find_start(self.start_from)

    def encoder(self) -> Location | None:
        """That of the start, or else the one that `fit` would take. The result keeps it."""
        start = self.saved_start()
        if start and (record := start.config.encoder):
            return Location(record.name, record.revision).resolve()
        default = find_default_encoder(Location(self.base_model), start)
        task = self.lone_task
        if not (default and self.default_encoder and task and task.kind.has_classes):
            return None
        return default.resolve() if takes_default_encoder(len(task.train.classes()), len(task.train.texts[0])) else None

    def build(self, cls: type[Aggregator]) -> Aggregator:
        if self.start_from is None:
            return cls.untrained(**self.options)
        return cls.from_pretrained(None if self.start_from == "shipped" else self.start_from, **self.options).train()

    def setup(self, stage: str) -> None:
        # For "bf16-true" and "16-true", Lightning would also round the trained weights, the episodes and every sum.
        if isinstance(plugin := self.trainer.precision_plugin, HalfPrecision):
            self.cast_frozen(torch.bfloat16 if plugin.precision == "bf16-true" else torch.float16)
            self.trainer.strategy.precision_plugin = Precision()

    def cast_frozen(self, dtype: torch.dtype) -> None:
        """Converts the LM's frozen weights, if the module has an LM."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.aggregator.parameters()), "lr": self.learning_rate}]

    def configure_optimizers(self) -> Any:
        groups = [group for group in self.parameter_groups() if group["params"]]
        optimizer = torch.optim.AdamW(groups, weight_decay=self.weight_decay, foreach=True)
        steps = max(int(self.trainer.estimated_stepping_batches), 20)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [group["lr"] for group in groups], total_steps=steps, pct_start=0.1
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def loss(self, episode: Any) -> Tensor:
        return cross_entropy(*self(episode))

    @autocast.suspend()
    def training_step(self, episode: Any) -> Tensor:
        loss = self.loss(episode)
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    @autocast.suspend()
    def validation_step(self, episode: Any) -> None:
        self.record(*self(episode))

    def on_validation_start(self) -> None:
        self._measured = {}

    def record(self, logits: Tensor, targets: Tensor, of: str = "") -> None:
        right = (logits.argmax(1) == targets).float()
        losses = cross_entropy(logits, targets, reduction="none")
        for name, values, scale in ((f"{of}log_loss", losses, 1), (f"{of}accuracy", right, 100)):
            self.log(f"validation/{name}", values.mean(), batch_size=1, sync_dist=True)
            self._measured.setdefault(re.sub("[_/]", " ", name), []).append(scale * values.cpu().numpy())

    def record_spans(self, log_likelihoods: Tensor, found: Sequence[Any], wanted: Sequence[Any]) -> None:
        """Each has an entry for each text."""
        right = sum(len({*a} & {*b}) for a, b in zip(found, wanted, strict=True))
        total = sum(map(len, [*found, *wanted]))
        self.log(LOSS, -log_likelihoods.mean().to(self.device), batch_size=1, sync_dist=True)
        self._measured.setdefault("log loss", []).append(-log_likelihoods.cpu().numpy())
        self._measured.setdefault("span F1", []).append(np.array([200 * right / total if total else 100.0]))

    def on_train_start(self) -> None:
        # Lightning would train on after a checkpoint at which the run had stopped early.
        stoppers = [callback for callback in self.trainer.callbacks if isinstance(callback, EarlyStopping)]  # type: ignore[attr-defined]
        self.trainer.should_stop |= any(stopper.stopped_epoch for stopper in stoppers)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()


def find_start(start_from: str | None) -> SavedFolder | None:
    return None if start_from in (None, "shipped") else SavedFolder.find(Location(str(start_from)).resolve())
