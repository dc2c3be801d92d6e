"""The Lightning module that trains the reader."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators import ReaderAggregator
from batchicl.train.episodes import Episode
from batchicl.train.fixed_weights import best_fixed_weights


class ReaderModule(LightningModule):
    """Trains a reader, one episode a batch.

    Args:
        width: Of the reader's transformer.
        layers: Of the reader's transformer.
        heads: Of the reader's transformer.
        learning_rate: The peak of a one-cycle schedule.
        weight_decay: As in AdamW.
    """

    def __init__(
        self, width: int = 32, layers: int = 2, heads: int = 2, learning_rate: float = 2e-3, weight_decay: float = 0.1
    ) -> None:
        super().__init__()
        self.reader = ReaderAggregator(width=width, layers=layers, heads=heads)
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def forward(self, episode: Episode) -> Tensor:
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        memory = self.reader.remember(episode.example_scores, episode.example_targets, weights)
        return self.reader.network(memory, episode.query_scores)

    def on_fit_start(self) -> None:
        episodes = self.trainer.datamodule.training  # type: ignore[attr-defined]
        self.reader.network.fixed_weights.copy_(best_fixed_weights(episodes))

    def training_step(self, episode: Episode) -> Tensor:
        loss = cross_entropy(self(episode), episode.query_targets)
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, episode: Episode) -> None:
        fixed = episode.query_scores @ self.reader.network.fixed_weights
        for name, logits in (("reader", self(episode)), ("fixed_weights", fixed)):
            measures = {
                f"validation/{name}/log_loss": cross_entropy(logits, episode.query_targets),
                f"validation/{name}/accuracy": (logits.argmax(1) == episode.query_targets).float().mean(),
            }
            self.log_dict(measures, batch_size=1, sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=self.weight_decay)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.learning_rate, total_steps=max(steps, 20), pct_start=0.1
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
