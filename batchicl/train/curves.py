"""The curves of a run's training and validation losses."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from batchicl.train.base_module import LOSS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A single step's loss is noisy, so a point of the training curve is the mean of at least this many steps, and the
# curve has at most this many points. Both are rough choices, not tuned.
MIN_STEPS_PER_POINT = 4
MAX_POINTS = 25


class Curves(Callback):
    """A callback that collects the losses of a run, keeps them in its checkpoints, and draws them."""

    def __init__(self) -> None:
        self.training: list[float] = []
        """The list has the loss of each step."""
        self.validation: dict[int, float] = {}
        """Each validation's loss is keyed by the number of steps before it."""
        # New losses stay on the device until an epoch ends, so that no step waits for them.
        self._pending: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *unused: Any) -> None:
        # Lightning has divided the loss by the number of accumulated batches.
        self._pending.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._fetch_pending()
        self.validation.setdefault(len(self.training), float(trainer.callback_metrics[LOSS]))

    def state_dict(self) -> dict[str, Any]:
        self._fetch_pending()
        return {"training": self.training, "validation": self.validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.training = state_dict["training"]
        self.validation = state_dict["validation"]

    def paint(self, figure: "Figure") -> None:
        """Draw both curves on a matplotlib figure."""
        self._fetch_pending()
        axes = figure.subplots()
        axes.plot(*self._smoothed_training(), label="training")
        axes.plot(list(self.validation), list(self.validation.values()), "o-", label="held out")
        axes.set(xlabel="steps", ylabel="log loss of what is trained")
        axes.set_ylim(bottom=0)
        axes.legend()

    def _fetch_pending(self) -> None:
        if self._pending:
            self.training += torch.stack(self._pending).tolist()
            self._pending = []

    def _smoothed_training(self) -> tuple[list[float], list[float]]:
        """Split the steps into stretches, and return the middle step and the mean loss of each stretch."""
        if not self.training:
            return [], []
        losses = np.array(self.training)
        points = max(1, min(MAX_POINTS, len(losses) // MIN_STEPS_PER_POINT))
        stretches = np.array_split(np.arange(len(losses)), points)
        return [steps.mean() + 1 for steps in stretches], [losses[steps].mean() for steps in stretches]
