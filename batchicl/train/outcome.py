"""What a run gained: the figures before and after, and the curves."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from batchicl.train.base_module import LOSS, Measures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In standard errors, summed over two measures.
MIN_GAIN = 1.0


def compare(before: Measures, after: Measures) -> list[tuple[str, float, float, float]]:
    """For each measure: its name, both means, and half the width of a 95% interval for their paired difference."""
    rows = []
    for name, values in after.items():
        gains = values - before[name]
        margin = 1.96 * gains.std() / max(len(gains) - 1, 1) ** 0.5
        old, new, margin = (round(float(value), 4) for value in (before[name].mean(), values.mean(), margin))
        rows.append((name, old, new, margin))
    return rows


def has_improved(before: Measures, after: Measures) -> bool:
    """Whether neither of the first two measures is worse, and together they gain more than chance would easily give.

    On few rows, either alone misleads. Each counts in units of its own standard error.
    """
    gains = [(after[name] - before[name]) * (-1 if name.endswith("loss") else 1) for name in list(after)[:2]]
    errors = [part.mean() / (part.std() / max(len(part) - 1, 1) ** 0.5 + 1e-9) for part in gains]
    return bool(min(errors) >= 0 and sum(errors) > MIN_GAIN)


class Curves(Callback):
    """Losses stay on the device until an epoch ends, so no step waits for them."""

    def __init__(self) -> None:
        self.training: list[float] = []
        self.validation: dict[int, float] = {}  # by the number of steps before it
        self._pending: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *unused: Any) -> None:
        self._pending.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.validation.setdefault(len(self.state_dict()["training"]), float(trainer.callback_metrics[LOSS]))

    def state_dict(self) -> dict[str, Any]:
        self.training += torch.stack(self._pending).tolist() if self._pending else []
        self._pending = []
        return {"training": self.training, "validation": self.validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.training = state_dict["training"]
        self.validation = state_dict["validation"]

    def paint(self, figure: "Figure") -> None:
        axes = figure.subplots()
        losses = np.array(self.state_dict()["training"])
        parts = np.array_split(np.arange(len(losses)), max(1, min(25, len(losses) // 4))) if len(losses) else []
        axes.plot([part.mean() + 1 for part in parts], [losses[part].mean() for part in parts], label="training")
        axes.plot(list(self.validation), list(self.validation.values()), "o-", label="held out")
        axes.set(xlabel="steps", ylabel="log loss of what is trained")
        axes.set_ylim(bottom=0)
        axes.legend()
