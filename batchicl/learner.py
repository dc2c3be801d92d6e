"""An LM that is ready to learn tasks. With `Fitted`, this is all that the layers above use of a model."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import check_choice, resolve
from batchicl.decisions.promise import Promise
from batchicl.fitted import Fitted
from batchicl.format.folder import SavedFolder
from batchicl.protocol import Kind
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
    saved_promise: Promise | None = None
    training: Training | None = None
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

    def identity(self) -> dict[str, Any]:
        """All about the LM that results depend on, by names that the user knows. Stored results are keyed by it."""
        return self.engine.identity()

    def induction_scores(self, seed: int) -> Tensor:
        return induction_scores(self.engine.backbone, seed)

    def aggregator_for(self, kind: Kind) -> Aggregator:
        return resolve(self.aggregator, kind)

    def task(self, texts: Any, labels: Any, options: TaskOptions, **others: Any) -> Task:
        return Task(texts, labels, options, self.saved_task, self.engine.warn_once, **others)

    @torch.no_grad()
    def fit(
        self, task: Task, aggregator: Aggregator | None = None, earlier: Fitted | dict[str, Tensor] | None = None
    ) -> Fitted:
        """An `earlier` fit, or its saved state, lends what it got from the LM."""
        chosen = resolve(aggregator or self.aggregator, task.kind, task.extras).eval()
        undecided = task.kind == "classification" and task.prior is None and "prior" in chosen.extras
        if undecided and chosen.prior:
            task = task.with_prior(chosen.prior)
        elif undecided and (remark := unequal_classes(task.sizes())):
            self.engine.warn_once(remark, topic="unequal classes")
        fit = in_smaller_batches(self.engine.backbone, lambda: Fitted(self.engine, chosen, task, earlier))
        if fit is None:
            raise MemoryError("The examples do not fit in memory. Use fewer or shorter ones, or a smaller model.")
        return fit

    def fit_saved(self, task: Task) -> Fitted:
        """On other hardware, rounding could tip a choice such as the layer, so the saved ones are kept."""
        fit = self.fit(task, earlier=usable_tensors(self.saved, self.engine) if self.saved else None)
        if self.saved_choices and fit.aggregator.choices(fit.state) != self.saved_choices:
            fit = self.fit(task, fit.aggregator.with_options(**self.saved_choices), fit)
        return fit.promising(self.saved_promise)
