"""Trains an adapter for one task, on the LM's own answer to the prompts that prediction will use."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import NearestAggregator, ReaderAggregator
from batchicl.aggregators.reader.combiner import best_threshold
from batchicl.format.schema import TaskRecord
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.metrics import by_row
from batchicl.prediction.predictions import Predictions
from batchicl.probes.logistic import Batch, fit_logistic
from batchicl.saved.snapshot import Snapshot
from batchicl.task.limits import check_size
from batchicl.train import one_task
from batchicl.train.base_module import LOSS, AggregatorModule, Measures
from batchicl.train.through_lm.module import LMModule
from batchicl.train.through_lm.objectives import SHOTS, AnswerLoss, LabelLoss, Objective
from batchicl.train.through_lm.rows import RowBatch, RowBatches

# The weights of the reader's answer and the LM's own, before held-out rows move them; and how firmly they are held.
BLEND, BLEND_FIRMNESS = (0.45, 0.4), 60.0


class AdapterModule(AggregatorModule):
    """Made from the `LMModule` of a config, whose LM and adapter it trains."""

    keeps_best_epoch = False  # the LM's own loss on held-out rows rises while its accuracy still does

    def __init__(self, source: LMModule, data: RowBatches) -> None:
        super().__init__(source.base_model, source.start_from, weight_decay=source.weight_decay)
        self.source, self.data, self.task = source, data, data.task
        self.generates = not self.task.kind.has_classes
        self.start = self.aggregator = source.aggregator_for(self.task.kind).requires_grad_(False)
        source.aggregator.requires_grad_(False)
        source.word_prompts_for(self.start)
        self.engine = source.engine
        self.examples = one_task.as_examples(self.task, self.task.train)
        check_size(0, 0 if self.generates else len(self.examples.classes()))
        self.measured_on = f"{len(self.task.test):,} held-out rows"

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.source.place_frozen(self.trainer.strategy.root_device)
        self.to(self.trainer.strategy.root_device)
        self.data.tokens, self.data.budget = self.objective.tokens, self.engine.backbone.batch_tokens

    def cast_frozen(self, dtype: torch.dtype) -> None:
        self.source.cast_frozen(dtype)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.source.parameter_groups()[1:]

    def fingerprint(self) -> Any:
        return self.source.fingerprint()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def training_step(self, batch: RowBatch) -> Tensor:
        with self.source.saving_memory(), self._precision():
            loss = self.objective.loss(batch.rows)
        self.log("train/log_loss", loss, batch_size=1, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: RowBatch) -> None:
        self.log(LOSS, self.objective.loss(batch.rows), batch_size=len(batch.rows), sync_dist=True)

    def judged(self, trained: bool) -> Measures:
        """The start as `fit` would give it; or the trained model, whose last weights this sets."""
        self.to(self.trainer.strategy.root_device)
        learner = Learner(self.engine)
        if not trained:
            return one_task.judged(self._fit(learner if self.source.continues else learner.frozen()), self.task.test)
        if self.generates:
            self.aggregator = NearestAggregator(shots=SHOTS)
            return one_task.judged(self._fit(learner), self.task.test)
        assert isinstance(self.start, ReaderAggregator)
        self.aggregator = self.start.with_options(context="zero_shot", prior="examples", taught=None)
        return self._blended(self._fit(learner))

    def restore(self, start: dict[str, Tensor]) -> None:
        self.aggregator = self.start
        super().restore(start)

    def snapshot(self, task: TaskRecord | None) -> Snapshot:
        result = replace(self.source.snapshot(task), aggregator=self.aggregator)
        untouched = self.aggregator is self.start and not self.source.continues
        return replace(result, write_adapter=None) if untouched else result

    @cached_property
    def objective(self) -> Objective:
        biases = dict((getattr(self.start.config, "taught", None) or {}).get("biases", ()))
        with torch.no_grad():
            return AnswerLoss(self.engine, self.task) if self.generates else LabelLoss(self.engine, self.task, biases)

    def _fit(self, learner: Learner) -> LMPredictor:
        return learner.fit(self.task.task(self.examples), self.aggregator)

    def _precision(self) -> AbstractContextManager[Any]:
        """Beside frozen weights in bfloat16, the adapter's products are in that too."""
        backbone = self.engine.backbone
        return torch.autocast(backbone.device.type, backbone.dtype) if backbone.dtype.itemsize < 4 else nullcontext()

    @torch.no_grad()
    def _blended(self, fit: LMPredictor) -> Measures:
        objective, several, held_out = self.objective, self.task.kind.multilabel, self.task.test
        assert isinstance(objective, LabelLoss)
        log_prior, truth = torch.tensor(fit.log_prior).float(), torch.from_numpy(one_task.truth_of(fit.task, held_out))
        reader = torch.tensor(fit.balanced_logits(fit.task.read_texts(held_out.texts), "Judging")).float().nan_to_num()
        adapted = objective.logits(list(range(len(self.task.train), len(objective.rows)))).cpu()
        inputs, threshold = torch.stack([reader, adapted], -1), None
        batch = Batch(inputs, truth.long().argmax(1), torch.ones(len(truth)), log_prior.expand(len(truth), -1))
        if several:
            batch = Batch.binary(inputs.flatten(0, 1), truth.flatten(), torch.ones(truth.numel()))
        weights = fit_logistic([batch], torch.tensor(BLEND), BLEND_FIRMNESS).clamp_min(0)
        probabilities = (inputs @ weights).sigmoid() if several else (inputs @ weights + log_prior).softmax(-1)
        if several:
            threshold = best_threshold(probabilities.flatten(), truth.flatten().float(), batch.weights)
        biases = [list(pair) for pair in zip(fit.task.wordings, objective.biases.tolist(), strict=True)]
        taught = {"biases": biases, "reader": float(weights[0]), "own": float(weights[1]), "threshold": threshold}
        self.aggregator = self.aggregator.with_options(taught=taught)
        return by_row(Predictions(probabilities.double().numpy(), threshold), truth.numpy())
