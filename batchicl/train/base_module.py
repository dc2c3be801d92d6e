"""What every training module does: the optimiser, the measures, small checkpoints and the result."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import identity_of
from batchicl.format.folder import SavedFolder
from batchicl.format.location import Location
from batchicl.format.schema import TaskRecord
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.saved.snapshot import Snapshot
from batchicl.saved.source import Source
from batchicl.utils import autocast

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
    measured_on = "validation episodes"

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
        self.base_model, self.start_from, self.options = base_model, start_from, options or {}
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.default_encoder, self.task_takes_encoder = default_encoder, False
        """The second is set for a lone task."""
        self.strict_loading = False  # checkpoints leave out the frozen LM
        self._measured: dict[str, list[np.ndarray]] = {}

    @abstractmethod
    def snapshot(self, task: TaskRecord | None) -> Snapshot:
        """The result of training."""

    def fingerprint(self) -> Any:
        """Of the weights that training starts from."""
        return identity_of(self.aggregator)

    def trained_state(self) -> dict[str, Tensor]:
        """A copy of all that training changes."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        return {k: v.clone() for k, v in self.state_dict().items() if k in trained or k.startswith("aggregator.")}

    def restore(self, start: dict[str, Tensor]) -> None:
        self.load_state_dict(start, strict=False)

    def judged(self, trained: bool) -> Measures:
        """Of each episode in the last validation, on all ranks."""
        means = {name: [part.mean() for part in parts] for name, parts in self._measured.items()}
        ranks: list[Any] = [means] * self.trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, means)
        return {name: np.concatenate([rank[name] for rank in ranks]) for name in means}

    def saved_start(self) -> SavedFolder | None:
        return (
            None if self.start_from in (None, "shipped") else SavedFolder.find(Location(str(self.start_from)).reached())
        )

    def encoder(self) -> Location | None:
        """That of the start, or else the one that `fit` would take. The result keeps it."""
        start = self.saved_start()
        if start and (record := start.config.encoder):
            return Location(record.name, record.revision).reached()
        default = Source(Location(self.base_model), LoadOptions(), start).default_encoder()
        return default.reached() if default and self.default_encoder and self.task_takes_encoder else None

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

    @autocast.suspended()
    def training_step(self, episode: Any) -> Tensor:
        loss = self.loss(episode)
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    @autocast.suspended()
    def validation_step(self, episode: Any) -> None:
        self.measure(*self(episode))

    def on_validation_start(self) -> None:
        self._measured = {}

    def measure(self, logits: Tensor, targets: Tensor, of: str = "") -> None:
        right = (logits.argmax(1) == targets).float()
        losses = cross_entropy(logits, targets, reduction="none")
        for name, values, scale in ((f"{of}log_loss", losses, 1), (f"{of}accuracy", right, 100)):
            self.log(f"validation/{name}", values.mean(), batch_size=1, sync_dist=True)
            self._measured.setdefault(re.sub("[_/]", " ", name), []).append(scale * values.cpu().numpy())

    def measure_spans(self, log_likelihoods: Tensor, found: Sequence[Any], wanted: Sequence[Any]) -> None:
        """Each has an entry for each text."""
        right, total = (
            sum(len({*a} & {*b}) for a, b in zip(found, wanted, strict=True)),
            sum(map(len, [*found, *wanted])),
        )
        self.log(LOSS, -log_likelihoods.mean().to(self.device), batch_size=1, sync_dist=True)
        self._measured.setdefault("log loss", []).append(-log_likelihoods.cpu().numpy())
        self._measured.setdefault("span F1", []).append(np.array([200 * right / total if total else 100.0]))

    def on_train_start(self) -> None:
        # Lightning would train on after a checkpoint at which the run had stopped early.
        stoppers = [callback for callback in self.trainer.callbacks if isinstance(callback, EarlyStopping)]  # type: ignore[attr-defined]
        self.trainer.should_stop |= any(stopper.stopped_epoch for stopper in stoppers)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()
