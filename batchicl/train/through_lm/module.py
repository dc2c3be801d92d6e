"""Trains any aggregator, and optionally a LoRA adapter, by backpropagation through the LM."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import import_choice, known, resolve
from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.lm_predictor import LMPredictor, run_fit
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.pretrained.save import write_aggregator, write_engine
from batchicl.protocol import Query
from batchicl.task.kinds import TaskKind
from batchicl.task.spans import Span
from batchicl.task.task import Task
from batchicl.train.base_module import AggregatorModule
from batchicl.train.through_lm.data import TextEpisode
from batchicl.utils import autocast
from batchicl.utils.location import ADAPTER_WEIGHTS, Location
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, loading
from batchicl.wrappers.model.backbone import Backbone, without_cudnn_attention
from batchicl.wrappers.model.encoder import SentenceEncoder


class LMModule(AggregatorModule):
    """Trains on `TextEpisodes`, through the same `fit` and `forward` that predict.

    Args:
        aggregator: A registered name, or module:Class.
        lora: Keywords for PEFT's LoraConfig. Without them the LM stays as it is.
        lora_learning_rate: The adapter's peak.
        dtype: Of the frozen weights; "auto" is bfloat16 where the device has it. Trained ones are float32.
        answer_tokens: In generation, how many of each answer's first tokens are trained on.
        chat: Whether to use the chat template. By default, as in `from_pretrained`.
        gradient_checkpointing: Run each block again in the backward pass, which saves most of the memory.
    """

    def __init__(
        self,
        aggregator: str = "attention",
        lora: dict[str, Any] | None = None,
        lora_learning_rate: float = 3e-4,
        dtype: str = "auto",
        answer_tokens: int = 3,
        chat: bool | None = None,
        gradient_checkpointing: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        aggregator = import_choice(aggregator)
        if aggregator not in known():
            raise ValueError(f"Unknown aggregator {aggregator!r}. Choose from {list(known())}.")
        start = self.saved_start()
        # An adapter for generation or spans is saved with the aggregator for those, which `aggregator_for` gives.
        is_other = start is not None and getattr(start.config.aggregator, "name", None) in ("nearest", "tagger")
        built = known()[aggregator].default() if is_other else self.build(known()[aggregator])
        if lora is None and not list(built.parameters()):
            raise ValueError(f"The {aggregator} aggregator has no weights. Choose another, or set model.lora.")
        lora_config = None if lora is None else LoraConfig(task_type="CAUSAL_LM", **lora)
        if lora_config and lora_config.lora_dropout:
            raise ValueError("The LM always runs without dropout, so lora_dropout would do nothing. Leave it out.")
        if lora_config and lora_config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
            raise ValueError(
                f"init_lora_weights={lora_config.init_lora_weights!r} changes the base model or needs data, so its "
                "adapter could not be saved by itself. Leave it out."
            )
        self.continues = bool(start and start.has(ADAPTER_WEIGHTS))
        if gradient_checkpointing and getattr(built.config, "site", "block") != "block":
            raise ValueError("gradient_checkpointing needs site='block'.")
        if dtype == "int8":
            raise ValueError("An LM in int8 cannot be trained through. Train in another dtype, then load in int8.")
        self.dtype_name = dtype
        self.gradient_checkpointing = gradient_checkpointing
        self.lora_learning_rate = lora_learning_rate
        self.answer_tokens = answer_tokens

        base = Location(self.base_model)
        if start and self.continues and self.base_model == DEFAULT_MODEL:  # an adapter knows its own LM
            record = start.config.base_model
            base = base.other(record.name, record.revision, record.subfolder)
        options = LoadOptions("cpu", "float32" if dtype == "auto" else dtype)
        lm, tokenizer, origin, _, self.checkpoint_dtype = loading.load(base.resolve(), options)
        lm.requires_grad_(False)
        if start and self.continues:
            identity.check_same(start.config.base_model, Backbone(lm))
            start.tensors(ADAPTER_WEIGHTS)  # which checks them
            with start.copy_of_adapter() as adapter:
                lm = loading.attach(lm, adapter, trainable=lora is not None)
            chat = start.config.settings.chat if chat is None else chat
        elif lora_config is not None:
            lm = get_peft_model(lm, lora_config)
        self.lm = lm.eval()
        # A cache that a block has filled would not be there when the block runs again.
        route = "plain" if gradient_checkpointing else "auto"
        self.engine = Engine(Backbone(self.lm), tokenizer, route, chat, progress=False)
        self.engine.origin = origin
        backbone = self.engine.backbone
        self.engine.has_base_tokenizer = True
        identity.check_same(built.saved_for, backbone)
        self.aggregator = built.with_options(**built.options_for_training(len(backbone.blocks), backbone.hidden_size))

    def aggregator_for(self, kind: TaskKind) -> Aggregator:
        """What the start answers with."""
        if kind.name in self.aggregator.kinds:
            return self.aggregator
        return Aggregator.from_pretrained(self.start_from) if self.saved_start() else resolve("auto", kind)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.place_frozen(self.trainer.strategy.root_device)

    def place_frozen(self, device: torch.device) -> None:
        """Only now is the device known."""
        if self.engine.encoder is None and (encoder := self.encoder()):
            self.engine.encoder = SentenceEncoder(encoder, device)
        if self.dtype_name == "auto" and self.engine.backbone.dtype == torch.float32:
            best = loading.best_dtype(device, self.checkpoint_dtype)
            self.cast_frozen(best if best == torch.bfloat16 else torch.float32)

    @contextmanager
    def saving_memory(self) -> Iterator[None]:
        blocks = self.engine.backbone.blocks if self.gradient_checkpointing else []
        for block in blocks:  # the hooks that read and write latents stay outside of what is run again
            block.forward = partial(checkpoint, without_cudnn_attention()(block.forward), use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    def training_step(self, episode: TextEpisode) -> Tensor:
        with self.saving_memory():
            return super().training_step(episode)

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
        logits, targets = self._answer(self._fit(episode), episode)
        return logits, torch.tensor(targets, device=logits.device)

    def loss(self, episode: TextEpisode) -> Tensor:
        if not isinstance(self.aggregator, TaggerAggregator):
            return super().loss(episode)
        fit, texts, spans = self._with_spans(episode)
        return -self.aggregator.log_likelihoods(fit.lm, fit.state, texts, spans).mean().to(self.device)

    @autocast.suspend()
    def validation_step(self, episode: TextEpisode) -> None:
        if not isinstance(tagger := self.aggregator, TaggerAggregator):
            return super().validation_step(episode)
        fit, texts, spans = self._with_spans(episode)
        lm = fit.lm.with_cache()  # so that the two calls read each text once
        found = [[span for span, _ in row] for row in tagger.extract(lm, fit.state, texts)]
        self.record_spans(tagger.log_likelihoods(lm, fit.state, texts, spans), found, spans)

    def write(self, folder: Path, with_adapter: bool = True) -> dict[str, Any]:
        engine = self.engine.with_plain_prompts if self.aggregator.prefers_plain_prompts else self.engine
        return write_aggregator(folder, self.aggregator) | write_engine(
            folder, engine, with_adapter, dtype=None, route="auto"
        )

    def _fit(self, episode: TextEpisode) -> LMPredictor:
        task = Task.parse(episode.examples.texts, episode.examples.given_labels, episode.options)
        return run_fit(self.engine, resolve(self.aggregator, task.kind), task)

    def _with_spans(self, episode: TextEpisode) -> tuple[LMPredictor, list[str], list[list[Span]]]:
        """With the queries, and their spans. A class that the examples lack is None."""
        fit = self._fit(episode)
        labels = episode.queries.given_labels
        index_of = dict(zip(fit.task.classes, count()))
        spans = [[Span(span["start"], span["end"], index_of.get(span["label"])) for span in row] for row in labels]
        return fit, [text for (text,) in fit.task.read_texts(episode.queries.texts)], spans

    def _answer(self, fit: LMPredictor, episode: TextEpisode) -> tuple[Tensor, list[int]]:
        texts = [query.fields for query in fit.bound.excerpts(episode.queries.texts, self.answer_tokens)]
        if fit.task.kind.single_label:
            targets = [fit.task.classes.index(label) for label in episode.queries.labels]
            return fit.logits([Query(text) for text in texts]), targets
        answers = fit.lm.prompter.answers.ended([str(label).strip() for label in episode.queries.labels])
        logits, targets = [], []
        for step in range(self.answer_tokens):
            if going := [(text, answer) for text, answer in zip(texts, answers, strict=True) if len(answer) > step]:
                logits.append(fit.logits([Query(text, answer[:step]) for text, answer in going]))
                targets += [answer[step] for _, answer in going]
        return torch.cat(logits), targets
