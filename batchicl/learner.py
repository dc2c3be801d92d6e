"""An LM that is ready to learn tasks. With `LMPredictor`, this is all that the layers above use of a model."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, identity_of
from batchicl.aggregators.registry import check_choice, resolve
from batchicl.format.folder import SavedFolder
from batchicl.lm_predictor import LMPredictor, with_default_prior
from batchicl.prediction.calibration import CalibrationSet
from batchicl.protocol import Kind
from batchicl.saved.promise import SavedCalibration
from batchicl.saved.state import usable_tensors
from batchicl.saved.training import Training
from batchicl.task.options import TaskOptions
from batchicl.task.prior import unequal_classes
from batchicl.task.saved_wording import Record
from batchicl.task.task import Task
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.induction import induction_scores
from batchicl.wrappers.model.memory import in_smaller_batches


@dataclass(frozen=True)
class Learner:
    """Get a model's with `auto.learner_of`. `engine` is for this layer and those below."""

    engine: Engine
    aggregator: str | Aggregator = "auto"
    saved_task: Record | None = None
    """Its wording is the default."""
    saved_choices: dict[str, Any] = field(default_factory=dict)
    """What the aggregator had settled on for the saved examples."""
    saved_promise: SavedCalibration | None = None
    training: Training = field(default_factory=Training)
    saved: SavedFolder | None = None
    """Where its state is."""

    def __post_init__(self) -> None:
        check_choice(self.aggregator)
        if isinstance(self.aggregator, Aggregator):
            identity.check_same(self.aggregator.saved_for, self.engine.backbone)

    @property
    def progress(self) -> bool:
        return self.engine.progress

    @property
    def has_parallel_context(self) -> bool:
        return self.engine.why_not_parallel is None

    def frozen(self) -> "Learner":
        """As it was before any training: the same LM with no adapter, and the default aggregator."""
        engine = copy.copy(self.engine)
        engine.backbone = engine.backbone.without_adapter()
        return Learner(engine, saved_task=self.saved_task)

    def with_aggregator(self, aggregator: str | Aggregator) -> "Learner":
        """The figures of a training run hold only for the aggregator that it gave."""
        training = self.training if aggregator is self.aggregator else Training(rows=self.training.rows)
        return replace(self, aggregator=aggregator, training=training)

    def about(self) -> dict[str, Any]:
        """How the LM runs, for a report."""
        backbone = self.engine.backbone
        where = {
            "model": backbone.base.config.name_or_path,
            "dtype": f"torch.{backbone.dtype_name}",
            "device": backbone.device.type,
        }
        where["encoder"] = self.engine.encoder and self.engine.encoder.origin.name
        return where | {"route": self.engine.choice[0], "chat": self.engine.chat, "window": backbone.window}

    def identity(self, task: Task | None = None, aggregator: Aggregator | None = None) -> dict[str, Any]:
        """All that answers depend on, by names that the user knows. Without a task, all about the LM.

        A saved state, a promise's threshold and an unfinished job each hold only while their part of it is the same.
        """
        if task is None:
            return self.engine.identity()
        aggregator = aggregator or self.aggregator_for(task.kind)
        of_task = with_default_prior(task, aggregator).identity()
        return self.engine.identity() | of_task | {"the aggregator": identity_of(aggregator)}

    def induction_scores(self, seed: int) -> Tensor:
        return induction_scores(self.engine.backbone, seed)

    def aggregator_for(self, kind: Kind) -> Aggregator:
        return resolve(self.aggregator, kind)

    def task(self, texts: Any, labels: Any, options: TaskOptions, **others: Any) -> Task:
        return Task(texts, labels, options, self.saved_task, self.engine.warn_once, **others)

    @torch.no_grad()
    def fit(
        self, task: Task, aggregator: Aggregator | None = None, earlier: LMPredictor | dict[str, Tensor] | None = None
    ) -> LMPredictor:
        """An `earlier` fit, or its saved state, lends what it got from the LM."""
        chosen = resolve(aggregator or self.aggregator, task.kind, task.extras).eval()
        if not (chosen.is_trained or chosen.was_saved):
            raise ValueError(
                f"This {type(chosen).__name__} has no trained weights. Train them with batchicl train and load the "
                "result, or choose an aggregator that needs none, such as 'auto' or 'mean'."
            )
        undecided = task.prior is None and with_default_prior(task, chosen).prior == "balanced"
        if undecided and (remark := unequal_classes(task.sizes())):
            self.engine.warn_once(remark, topic="unequal classes")
        fit = in_smaller_batches(self.engine.backbone, lambda: LMPredictor(self.engine, chosen, task, earlier))
        if fit is None:
            raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
        return fit

    def fit_saved(self, task: Task) -> LMPredictor:
        """On other hardware, rounding could tip a choice such as the layer, so the saved ones are kept."""
        fit = self.fit(task, earlier=usable_tensors(self.saved, self.engine) if self.saved else None)
        if self.saved_choices and fit.aggregator.choices(fit.state) != self.saved_choices:
            fit = self.fit(task, fit.aggregator.with_options(**self.saved_choices), fit)
        return fit

    def saved_calibration(self, task: Task) -> CalibrationSet | None:
        """It has a threshold only if that was set for just this LM, aggregator and task."""
        return self.saved_promise.for_model(self.identity(task)) if self.saved_promise else None

    def promising(self, fit: LMPredictor, calibration: CalibrationSet | None) -> LMPredictor:
        return fit.promising(calibration, self.training.rows)
