"""Trains any aggregator, and optionally a LoRA adapter, by backpropagation through the LM."""

from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from batchicl.aggregators.registry import known, resolve
from batchicl.fitted import Fitted
from batchicl.format.folder import ADAPTER_WEIGHTS, SavedFolder
from batchicl.format.location import Location
from batchicl.learner import Learner
from batchicl.options import LoadOptions
from batchicl.protocol import Query
from batchicl.saved.snapshot import Snapshot, snapshot
from batchicl.task.task import Task
from batchicl.train.base_module import AggregatorModule
from batchicl.train.through_lm.data import TextEpisode
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, loading
from batchicl.wrappers.model.backbone import Backbone


class LMModule(AggregatorModule):
    """Trains on `TextEpisodes`, through the same `fit` and `forward` that predict.

    Args:
        aggregator: A registered name.
        lora: Keywords for PEFT's LoraConfig. Without them the LM stays as it is.
        lora_learning_rate: The adapter's peak.
        dtype: Of the frozen weights. Trained ones are float32.
        answer_tokens: In generation, how many of each answer's first tokens are trained on.
        chat: Whether to use the chat template. By default, if there is one.
    """

    def __init__(
        self,
        aggregator: str = "attention",
        lora: dict[str, Any] | None = None,
        lora_learning_rate: float = 3e-4,
        dtype: str = "float32",
        answer_tokens: int = 3,
        chat: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if aggregator not in known():
            raise ValueError(f"Unknown aggregator {aggregator!r}. Choose from {list(known())}.")
        built = self.build(known()[aggregator])
        if lora is None and not list(built.parameters()):
            raise ValueError(f"The {aggregator} aggregator has no weights. Choose another, or set model.lora.")
        lora_config = None if lora is None else LoraConfig(task_type="CAUSAL_LM", **lora)
        start = (
            None if self.start_from in (None, "shipped") else SavedFolder.find(Location(str(self.start_from)).reached())
        )
        if start and start.has(ADAPTER_WEIGHTS):
            raise ValueError(
                f"{start.location} has an adapter, and training cannot continue one. Start from its config."
            )
        self.lora_learning_rate, self.answer_tokens = lora_learning_rate, answer_tokens

        lm, tokenizer, origin, _ = loading.load(Location(self.base_model).reached(), LoadOptions("cpu", dtype))
        lm.requires_grad_(False)
        self.lm = lm if lora_config is None else get_peft_model(lm, lora_config)
        self.engine = Engine(Backbone(self.lm), tokenizer, chat=chat, progress=False)
        self.engine.origin, backbone = origin, self.engine.backbone
        identity.check_same(built.saved_for, backbone)
        self.aggregator = built.with_options(**built.options_for_training(len(backbone.blocks), backbone.hidden_size))

    def parameter_groups(self) -> list[dict[str, Any]]:
        adapter = [weight for weight in self.lm.parameters() if weight.requires_grad]
        return [*super().parameter_groups(), {"params": adapter, "lr": self.lora_learning_rate}]

    def cast_frozen(self, dtype: torch.dtype) -> None:
        for name, tensor in (*self.lm.named_parameters(), *self.lm.named_buffers()):
            # Rotary frequencies stay in float32, as when a model is loaded in half precision.
            if tensor.is_floating_point() and not tensor.requires_grad and "inv_freq" not in name:
                tensor.data = tensor.data.to(dtype)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # it is text

    def forward(self, episode: TextEpisode) -> tuple[Tensor, Tensor]:
        """Logits and their targets. Nothing is cached between episodes, so gradients reach the examples' keys too."""
        task = Task(episode.examples.texts, episode.examples.labels, episode.options)
        logits, targets = self._answer(Fitted(self.engine, resolve(self.aggregator, task.kind), task), episode)
        return logits, torch.tensor(targets, device=logits.device)

    def fingerprint(self) -> Any:
        return [super().fingerprint(), Learner(self.engine).identity()]

    def snapshot(self, task: dict[str, Any] | None) -> Snapshot:
        result = snapshot(self.engine, self.aggregator, task=task)
        return replace(result, settings=result.settings | {"dtype": None})

    def _answer(self, fit: Fitted, episode: TextEpisode) -> tuple[Tensor, list[int]]:
        texts = fit.queries(episode.queries.texts, self.answer_tokens)
        if fit.task.kind == "classification":
            targets = [fit.task.classes.index(label) for label in episode.queries.labels]
            return fit.logits([Query(text) for text in texts]), targets
        answers = fit.lm.prompter.answers.ended([str(label).strip() for label in episode.queries.labels])
        logits, targets = [], []
        for step in range(self.answer_tokens):
            if going := [(text, answer) for text, answer in zip(texts, answers, strict=True) if len(answer) > step]:
                logits.append(fit.logits([Query(text, answer[:step]) for text, answer in going]))
                targets += [answer[step] for _, answer in going]
        return torch.cat(logits), targets
