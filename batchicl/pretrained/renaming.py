"""Carrying a renaming of classes through all that a model has learned, whether it is fitted or still in its save."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.reader import adapter_blend, mixture
from batchicl.prediction.calibration import CalibrationSet
from batchicl.saved.folder import SavedFolder
from batchicl.task.classes import default_wording
from batchicl.task.renaming import Renaming
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary
from batchicl.utils.hashing import digest_of


@dataclass(frozen=True)
class ModelRenaming:
    """This applies a renaming to the parts of a model that has this aggregator."""

    renaming: Renaming
    aggregator: Aggregator

    def of_task(self, task: Task) -> Task:
        """Return the task with its new classes, and with what a saved summary of unlabelled texts says of them."""
        renamed = self.renaming.of_task(task, self._trained_wordings, self._keeps_texts)
        if task.unlabelled_summary is None:
            return renamed
        return renamed.with_domain(self._of_summary(task.unlabelled_summary, task, renamed))

    def of_spec(self, spec: TaskSpec) -> TaskSpec:
        """Return a saved task's wording for the new classes."""
        return self.renaming.of_spec(spec, self._trained_wordings)

    def changed_options(self, spec: TaskSpec) -> dict[str, Any]:
        """Return the aggregator's options that change with the task of this saved spec.

        An adapter knows a class by its wording, which stays if only the name changes. It never learned a merged class,
        which is therefore left to the reader.
        """
        if self._blend is None:
            return {}
        wording_of = spec.label_names or {}
        groups = self.renaming.groups(spec.classes or ()).values()
        intact = [wording_of.get(old[0], default_wording(old[0])) for old in groups if len(old) == 1]
        return {"adapter_blend": adapter_blend.restricted(self._blend, intact)}

    def describe_retired(self, task: Task) -> str | None:
        """Tell the user what becomes of the examples of retired classes, or return None if there are none."""
        return self.renaming.describe_retired(task, self._keeps_texts)

    def of_save(self, saved: SavedFolder) -> SavedFolder:
        """Return the save as if it had been made after the renaming. Its files stay as they are."""
        config = saved.config
        if config.task is None:
            return saved
        changes: dict[str, Any] = {"task": self.of_spec(config.task)}
        if config.aggregator:
            options = config.aggregator.options | self.changed_options(config.task)
            changes["aggregator"] = config.aggregator.model_copy(update={"options": options})
        return _RenamedSave(saved.location, config.model_copy(update=changes), saved.raw_config, saved, self)

    @property
    def _keeps_texts(self) -> bool:
        return "off_topic" in self.aggregator.extras

    @property
    def _blend(self) -> dict[str, Any] | None:
        return getattr(self.aggregator.config, "adapter_blend", None)

    @property
    def _trained_wordings(self) -> list[str]:
        return adapter_blend.trained_wordings(self._blend) if self._blend else []

    def _of_summary(self, summary: UnlabelledSummary, before: Task, after: Task) -> UnlabelledSummary:
        """Return the summary for the new classes. A merged class has the shares of its parts together."""
        parts = np.array([[self.renaming(old) == new for old in before.classes] for new in after.classes])
        arrays = summary.for_classes(before.wordings)
        log_prior = logsumexp(np.where(parts, arrays["log_prior"], -np.inf), 1)
        carried = mixture.regrouped(arrays, parts) | {"log_prior": (log_prior - log_prior.mean()).astype(np.float32)}
        # The texts themselves would teach the new classes something else, so the digest is no longer theirs.
        return UnlabelledSummary(digest_of(summary.digest, parts.tolist()), list(after.wordings), carried)


@dataclass(frozen=True)
class _RenamedSave(SavedFolder):
    """This save gives the task and the calibration rows of the `original` after a renaming."""

    original: SavedFolder
    change: ModelRenaming

    @cached_property
    def task(self) -> Task | None:
        task = self.original.task
        return None if task is None else self.change.of_task(task)

    def calibration(self, identity: dict[str, Any] | None = None) -> CalibrationSet | None:
        calibration = self.original.calibration()
        return calibration and calibration.renamed(self.change.renaming)
