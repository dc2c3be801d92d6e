"""Trains an adapter for one task, on the LM's own answer to the prompts that prediction will use."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import NearestAggregator, ReaderAggregator
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.combiner import best_threshold
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import LMPredictor, fit_predictor
from batchicl.prediction.metrics import by_row
from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import check_size
from batchicl.train import one_task
from batchicl.train.base_module import LOSS, Measures
from batchicl.train.through_lm.module import LMModule
from batchicl.train.through_lm.objectives import SHOTS, AnswerLoss, LabelLoss, Objective
from batchicl.wrappers.engine import Engine

# The weights of the reader's answer and the LM's own, before held-out rows move them; and how firmly they are held.
BLEND = (0.45, 0.4)
BLEND_FIRMNESS = 60.0


class AdapterModule(LMModule):
    """What `LMModule` stands for where its adapter is trained on the rows of a lone task."""

    keeps_best_epoch = False  # the LM's own loss on held-out rows rises while its accuracy still does

    def __init__(self, task: TaskData, **settings: Any) -> None:
        super().__init__(**settings)
        self.task = task
        self.generates = not task.kind.has_classes
        self.start = self.aggregator = self.aggregator_for(task.kind).requires_grad_(False)
        self.examples = one_task.as_examples(task, task.train)
        check_size(0, 0 if self.generates else len(self.examples.classes()))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.to(self.trainer.strategy.root_device)
        self.data.tokens = self.objective.tokens
        self.data.budget = self.engine.backbone.batch_tokens

    def parameter_groups(self) -> list[dict[str, Any]]:
        return super().parameter_groups()[1:]

    def training_step(self, batch: Any) -> Tensor:
        with self.saving_memory(), self._precision():
            loss = self.objective.loss(batch.rows)
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log(LOSS, self.objective.loss(batch.rows), batch_size=len(batch.rows), sync_dist=True)

    def measure(self, trained: bool) -> Measures:
        """The start as `fit` would give it; or the trained model, whose last weights this sets."""
        self.to(self.trainer.strategy.root_device)
        if not trained:
            return one_task.measure(
                self._fit_examples(self.engine if self.continues else self.engine.without_adapter()), self.task.test
            )
        if self.generates:
            self.aggregator = NearestAggregator(shots=SHOTS)
            return one_task.measure(self._fit_examples(self.engine), self.task.test)
        assert isinstance(self.start, ReaderAggregator)
        self.aggregator = self.start.with_options(context="zero_shot", prior="examples", adapter_blend=None)
        return self._fit_blend(self._fit_examples(self.engine))

    def restore(self, start: dict[str, Tensor]) -> None:
        self.aggregator = self.start
        super().restore(start)

    def write(self, folder: Path, with_adapter: bool = True) -> dict[str, Any]:
        return super().write(folder, with_adapter=self.aggregator is not self.start or self.continues)

    @cached_property
    def objective(self) -> Objective:
        biases = dict((getattr(self.start.config, "adapter_blend", None) or {}).get("biases", ()))
        with torch.no_grad():
            return AnswerLoss(self.engine, self.task) if self.generates else LabelLoss(self.engine, self.task, biases)

    def _fit_examples(self, engine: Engine) -> LMPredictor:
        return fit_predictor(engine, self.aggregator, self.task.task(self.examples))

    def _precision(self) -> AbstractContextManager[Any]:
        """Beside frozen weights in bfloat16, the adapter's products are in that too."""
        backbone = self.engine.backbone
        return torch.autocast(backbone.device.type, backbone.dtype) if backbone.dtype.itemsize < 4 else nullcontext()

    @torch.no_grad()
    def _fit_blend(self, fit: LMPredictor) -> Measures:
        objective = self.objective
        several = self.task.kind.multilabel
        held_out = self.task.test
        assert isinstance(objective, LabelLoss)
        log_prior = torch.tensor(fit.log_prior).float()
        truth = torch.from_numpy(one_task.truth_of(fit.task, held_out))
        reader = torch.tensor(fit.balanced_logits(fit.task.read_texts(held_out.texts), "Judging")).float().nan_to_num()
        adapted = objective.logits(list(range(len(self.task.train), len(objective.rows)))).cpu()
        inputs = torch.stack([reader, adapted], -1)
        threshold = None
        batch = Batch(inputs, truth.long().argmax(1), torch.ones(len(truth)), log_prior.expand(len(truth), -1))
        if several:
            batch = Batch.binary(inputs.flatten(0, 1), truth.flatten(), torch.ones(truth.numel()))
        weights = fit_logistic([batch], torch.tensor(BLEND), BLEND_FIRMNESS).clamp_min(0)
        probabilities = (inputs @ weights).sigmoid() if several else (inputs @ weights + log_prior).softmax(-1)
        if several:
            threshold = best_threshold(probabilities.flatten(), truth.flatten().float(), batch.weights)
        biases = [list(pair) for pair in zip(fit.task.wordings, objective.biases.tolist(), strict=True)]
        adapter_blend = {"biases": biases, "reader": float(weights[0]), "lm": float(weights[1]), "threshold": threshold}
        self.aggregator = self.aggregator.with_options(adapter_blend=adapter_blend)
        return by_row(Predictions(probabilities.double().numpy(), threshold), truth.numpy())
