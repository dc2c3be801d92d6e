"""The module and the data module of the config `lora`, which train an adapter for the user's own task.

On one task, the adapter is trained on batches of rows: on the LM's own answer to the prompts that prediction will use.
Several tasks, spans and `shots` need few-shot episodes, which both classes leave to their base classes.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from batchicl.aggregators import Aggregator, NearestAggregator
from batchicl.aggregators.choice import resolve
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor, fit_predictor
from batchicl.options import DEFAULT_MODEL
from batchicl.task.inputs import check_size
from batchicl.task.kinds import TaskKind
from batchicl.train import one_task
from batchicl.train.base_module import LOSS, Measures
from batchicl.train.through_lm.blend import fit_blend
from batchicl.train.through_lm.data import EPOCHS, TextEpisode, TextEpisodes
from batchicl.train.through_lm.gradients import Part, as_one_loss, differentiate
from batchicl.train.through_lm.module import LMModule
from batchicl.train.through_lm.objectives import SHOTS, AnswerLoss, LabelLoss, Objective
from batchicl.train.through_lm.passes import Splitter
from batchicl.train.through_lm.row_batches import RowBatch, training_batches, validation_batches
from batchicl.utils.location import Location
from batchicl.wrappers.engine import Engine


class AdapterData(TextEpisodes):
    """A data module that gives an `AdapterModule` the rows of one task, of which it holds some out.

    It gives episodes, as `TextEpisodes` does, for several tasks, for spans, with `shots`, or if the module's
    aggregator has to be trained too.

    Args:
        dataset: The labelled rows, in any form that `TextEpisodes` takes.
        episodes: How many steps an epoch has. By default an epoch is one pass over the rows, or 32 episodes.
        shots: The least and the most examples of each class. Giving them asks for episodes.
        queries: How many rows a step has. The default suits the task's size, or is 12 in an episode.
    """

    def __init__(
        self,
        dataset: Any = None,
        episodes: int | None = None,
        shots: tuple[int, int] | None = None,
        queries: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(dataset, episodes=episodes, shots=shots, queries=queries, **settings)
        self._offers_rows = self.has_one_task and shots is None and not self.train_tasks[0].kind.has_spans
        self._steps = episodes
        self._rows_per_step = queries
        self.split: TaskData | None = None
        """After `setup`, this is the task with its held-out rows as test rows, or None if the batches are episodes."""

    def prepare_batches(self) -> None:
        """Hold out rows of the one task, or else prepare episodes."""
        module = self.module
        if not (self._offers_rows and isinstance(module, AdapterModule) and module.has_ready_aggregator):
            super().prepare_batches()
        elif self.split is None:
            (task,) = self.train_tasks
            self.split = one_task.with_held_out(task, self.usable_rows(task), module.rows_of_start)

    def train_dataloader(self) -> DataLoader:
        if self.split is None:
            return super().train_dataloader()
        batches = training_batches(
            tokens=self.module.objective.tokens[: len(self.split.train)],
            device_type=self.module.trainer.strategy.root_device.type,
            ranks=self.module.trainer.world_size,
            seed=self.seed,
            steps=self._steps,
            rows_per_step=self._rows_per_step,
        )
        return self.loader(batches, EPOCHS)

    def val_dataloader(self) -> DataLoader:
        if self.split is None:
            return super().val_dataloader()
        first = len(self.split.train)
        return self.loader(validation_batches(range(first, first + len(self.split.test))))

    def trained_rows(self) -> Rows:
        if self.split is None:
            return super().trained_rows()
        return Rows.join([self.split.train, self.split.test])  # The held-out rows settle the blend, so they count too.

    def describe_validation(self) -> str:
        if self.split is None:
            return super().describe_validation()
        return f"{len(self.split.test):,} held-out rows"


class AdapterModule(LMModule):
    """A module that trains a LoRA adapter on the rows of one task, and leaves the aggregator as it is.

    Call `finish` after training, which blends the adapted LM's answer with the reader's. Given episodes, the module
    trains the aggregator and the adapter together, as `LMModule` does.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of an LM.
        aggregator: A registered name, or module:Class. Any but the reader is trained on episodes.
        lora: Keywords for PEFT's LoraConfig. Without them the LM stays as it is.
        pass_tokens: The most tokens in one pass of the LM over several rows. By default the free memory decides. A
            larger step is split into passes, which changes its result only by rounding.
    """

    def __init__(
        self,
        base_model: str | LMModel = DEFAULT_MODEL,
        aggregator: str = "reader",
        lora: dict[str, Any] | None = None,
        pass_tokens: int | None = None,
        **settings: Any,
    ) -> None:
        if pass_tokens is not None and pass_tokens < 1:
            raise ValueError(f"pass_tokens must be at least 1, not {pass_tokens}.")
        super().__init__(base_model=base_model, aggregator=aggregator, lora=lora, **settings)
        self.splitter = Splitter(pass_tokens, self.gradient_checkpointing)
        is_zero_shot_reader = aggregator == "reader" and self.options.get("context", "zero_shot") == "zero_shot"
        self.has_ready_aggregator = bool(self.start_from) and lora is not None and is_zero_shot_reader
        """This says whether the aggregator may be left as it is, on the prompts that the adapter is trained on."""
        self.task: TaskData | None = None

    def setup(self, stage: str) -> None:
        if isinstance(self.data, AdapterData):
            self._suit_data(self.data)
        super().setup(stage)
        if self.task is not None:
            self.to(self.trainer.strategy.root_device)
            _ = self.objective  # It runs the LM, and has to be built outside of Lightning's inference mode.
        elif self.splitter.max_tokens:
            raise ValueError(
                "This run trains on episodes, which pass_tokens cannot split. To save memory, turn on "
                "gradient_checkpointing, or lower the data's queries or shots."
            )

    def _suit_data(self, data: AdapterData) -> None:
        """Take the data's one task. For episodes of spans, take the tagger as the aggregator to train."""
        if self.task is not None:
            if self.task != data.split:
                raise ValueError("This AdapterModule has another task than its data. Build a new one for these data.")
        elif data.split is not None:
            self.take_task(data.split)
        elif self.has_ready_aggregator and all(task.kind.has_spans for task in data.train_tasks):
            self.aggregator = self._aggregator_for(data.train_tasks[0].kind).train()

    def take_task(self, task: TaskData) -> None:
        """Prepare to train on the rows of a task, whose test rows are the held-out rows."""
        self.task = task
        self.examples = one_task.as_examples(task, task.train)
        check_size(0, len(self.examples.classes()) if task.kind.has_classes else 0)
        self.aggregator = self._aggregator_for(task.kind).requires_grad_(False)
        self.start_aggregator = self.aggregator
        self.keeps_best_epoch = False  # The LM's own loss on held-out rows rises while its accuracy still does.

    def _aggregator_for(self, kind: TaskKind) -> Aggregator:
        """Return the aggregator with which the start answers this kind of task."""
        if kind.name in self.aggregator.kinds:
            return self.aggregator
        if self.saved_start():
            return Aggregator.from_pretrained(self.start_from)
        return resolve("auto", kind)

    @cached_property
    @torch.no_grad()
    def objective(self) -> Objective:
        """Return the loss on the task's rows."""
        assert self.task is not None
        if not self.task.kind.has_classes:
            return AnswerLoss(self.engine, self.task)
        earlier_blend = getattr(self.start_aggregator.config, "adapter_blend", None) or {}
        return LabelLoss(self.engine, self.task, dict(earlier_blend.get("biases", ())))

    def encoder(self) -> Location | None:
        return self.encoder_for(self.task)

    def training_step(self, batch: RowBatch | TextEpisode) -> Tensor:
        if not isinstance(batch, RowBatch):
            return super().training_step(batch)
        loss = self.loss_of_rows(batch.rows, self._loss_scale())
        self.log_training_loss(loss)
        return loss

    def loss_of_rows(self, rows: list[int], scale: Tensor | None = None) -> Tensor:
        """Return the mean loss of a step's rows, for which only one pass at a time holds its activations.

        Each pass is differentiated at once, with its loss multiplied by any `scale`.
        """
        weights = [weight for weight in self.lm.parameters() if weight.requires_grad]
        terms = self.objective.count_terms(rows)

        def run_pass(part: list[int]) -> Part:
            with self._lm_precision():
                loss = self.objective.summed_loss(part) / terms
            return differentiate(loss, weights, scale)

        return as_one_loss(self.splitter.run(self.objective, rows, run_pass), weights)

    def _loss_scale(self) -> Tensor | None:
        """Return the factor by which the trainer scales losses in float16, or None if it does not."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return None if scaler is None else scaler.scale(torch.ones((), device=self.device))

    def validation_step(self, batch: RowBatch | TextEpisode) -> None:
        if isinstance(batch, RowBatch):
            losses = list(self.splitter.run(self.objective, batch.rows, self.objective.summed_loss))
            mean_loss = torch.stack(losses).sum() / self.objective.count_terms(batch.rows)
            self.log(LOSS, mean_loss, batch_size=len(batch.rows), sync_dist=True)
        else:
            super().validation_step(batch)

    def measure_start(self) -> Measures:
        """Measure the start on the held-out rows, as `fit` would give it on the other rows."""
        if self.task is None:
            return super().measure_start()
        engine = self.engine if self.continues_adapter else self.engine.without_adapter()
        return one_task.measure(self._fit_examples(engine, self.task), self.task.test)

    def finish(self) -> Measures:
        """Set the aggregator up for the adapted LM, and measure the two together on the held-out rows."""
        if self.task is None:
            return super().finish()
        if not isinstance(self.objective, LabelLoss):
            self.aggregator = NearestAggregator(shots=SHOTS)
            return one_task.measure(self._fit_examples(self.engine, self.task), self.task.test)
        self.aggregator = self.start_aggregator.with_options(context="zero_shot", prior="examples", adapter_blend=None)
        blend, measures = fit_blend(self._fit_examples(self.engine, self.task), self.objective, self.task)
        self.aggregator = self.aggregator.with_options(adapter_blend=blend)
        return measures

    def restore(self, start: dict[str, Tensor]) -> None:
        if self.task is not None:
            self.aggregator = self.start_aggregator
        super().restore(start)

    def _fit_examples(self, engine: Engine, task: TaskData) -> LMPredictor:
        return fit_predictor(engine, self.aggregator, task.task(self.examples))

    def _lm_precision(self) -> AbstractContextManager[Any]:
        """Return a context in which the adapter's products are in half precision, if the frozen weights are."""
        backbone = self.engine.backbone
        if backbone.dtype.itemsize < torch.float32.itemsize:
            return torch.autocast(backbone.device.type, backbone.dtype)
        return nullcontext()
