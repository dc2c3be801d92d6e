"""The module that trains any aggregator, and optionally a LoRA adapter, by backpropagation through the LM."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import write_aggregator
from batchicl.aggregators.choice import import_choice, resolve
from batchicl.aggregators.registry import known
from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.lm_predictor import LMPredictor, run_fit
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.pretrained.save import write_engine
from batchicl.protocol import Query
from batchicl.saved.folder import SavedFolder
from batchicl.task.span_forms import Span
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.train.base_module import AggregatorModule
from batchicl.train.through_lm.data import TextEpisode, TextEpisodes
from batchicl.utils import autocast
from batchicl.utils.location import ADAPTER_WEIGHTS, Location
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, loading
from batchicl.wrappers.model.backbone import Backbone, without_cudnn_attention
from batchicl.wrappers.model.encoder import SentenceEncoder


class LMModule(AggregatorModule):
    """A module that trains on `TextEpisodes`, through the same `fit` and `forward` that predict.

    Args:
        aggregator: A registered name, or module:Class.
        lora: Keywords for PEFT's LoraConfig. Without them the LM stays as it is.
        lora_learning_rate: The peak of the adapter's learning rate.
        dtype: The dtype of the frozen weights; "auto" is bfloat16 where the device has it. Trained ones are float32.
        answer_tokens: In generation, how many of each answer's first tokens are trained on.
        chat: Whether to use the chat template. The default is that of `from_pretrained`.
        gradient_checkpointing: Whether each block runs again in the backward pass, which saves most of the memory.
    """

    data_class = TextEpisodes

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
        self.lora_learning_rate = lora_learning_rate
        self.dtype_name = dtype
        self.answer_tokens = answer_tokens
        self.gradient_checkpointing = gradient_checkpointing
        start = self.saved_start()
        self.continues_adapter = bool(start and start.has(ADAPTER_WEIGHTS))
        """This says whether the start has an adapter already."""

        # The settings are checked before the LM loads, which may take minutes.
        name = import_choice(aggregator)
        built = self._build_aggregator(name, start)
        if lora is None and not list(built.parameters()):
            raise ValueError(f"The {name} aggregator has no weights. Choose another, or set model.lora.")
        lora_config = None if lora is None else _lora_config(lora)
        if gradient_checkpointing and getattr(built.config, "site", "block") != "block":
            raise ValueError("gradient_checkpointing needs site='block'.")
        if dtype == "int8":
            raise ValueError("An LM in int8 cannot be trained through. Train in another dtype, then load in int8.")

        self._load_lm(start if self.continues_adapter else None, lora_config, chat)
        backbone = self.engine.backbone
        identity.check_same(built.saved_for, backbone)
        self.aggregator = built.with_options(**built.options_for_training(len(backbone.blocks), backbone.hidden_size))

    def _build_aggregator(self, name: str, start: SavedFolder | None) -> Aggregator:
        if name not in known():
            raise ValueError(f"Unknown aggregator {name!r}. Choose from {list(known())}.")
        cls = known()[name]
        # An adapter for generation or spans is saved with the aggregator of that kind of task, not with `name`'s.
        if start is not None and getattr(start.config.aggregator, "name", None) in ("nearest", "tagger"):
            return cls.default()
        return self.build(cls)

    def _load_lm(self, saved_adapter: SavedFolder | None, lora_config: LoraConfig | None, chat: bool | None) -> None:
        """Load the frozen LM on the CPU, with the saved adapter or else any new one, and build its engine."""
        base = Location(self.base_model)
        if saved_adapter and self.base_model == DEFAULT_MODEL:  # An adapter knows its own LM.
            record = saved_adapter.config.base_model
            base = base.other(record.name, record.revision, record.subfolder)
        options = LoadOptions("cpu", "float32" if self.dtype_name == "auto" else self.dtype_name)
        loaded = loading.load(base.resolve(), options)
        self.checkpoint_dtype = loaded.checkpoint_dtype
        lm = loaded.lm.requires_grad_(False)

        if saved_adapter:
            identity.check_same(saved_adapter.config.base_model, Backbone(lm))
            saved_adapter.tensors(ADAPTER_WEIGHTS)  # Reading the weights checks them.
            with saved_adapter.copy_of_adapter() as adapter:
                lm = loading.attach(lm, adapter, trainable=lora_config is not None)
            if chat is None:
                chat = saved_adapter.config.settings.chat
        elif lora_config is not None:
            lm = get_peft_model(lm, lora_config)
        self.lm = lm.eval()

        # A cache that a block has filled would not be there when the block runs again.
        route = "plain" if self.gradient_checkpointing else "auto"
        self.engine = Engine(Backbone(self.lm), loaded.tokenizer, route, chat, progress=False)
        self.engine.take_loading_record(loaded)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # The encoder and the best dtype depend on the device, which is known only now.
        device = self.trainer.strategy.root_device
        if self.engine.encoder is None:
            encoder = self.encoder()
            if encoder:
                self.engine.encoder = SentenceEncoder(encoder, device)
        if self.dtype_name == "auto" and self.engine.backbone.dtype == torch.float32:
            best = loading.best_dtype(device, self.checkpoint_dtype)
            self.cast_frozen(best if best == torch.bfloat16 else torch.float32)

    def cast_frozen(self, dtype: torch.dtype) -> None:
        for name, tensor in (*self.lm.named_parameters(), *self.lm.named_buffers()):
            # Rotary frequencies stay in float32, as when a model is loaded in half precision.
            if tensor.is_floating_point() and not tensor.requires_grad and "inv_freq" not in name:
                tensor.data = tensor.data.to(dtype)

    def parameter_groups(self) -> list[dict[str, Any]]:
        adapter = [weight for weight in self.lm.parameters() if weight.requires_grad]
        return [*super().parameter_groups(), {"params": adapter, "lr": self.lora_learning_rate}]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # A batch holds no tensors.

    @contextmanager
    def saving_memory(self) -> Iterator[None]:
        """Checkpoint the LM's blocks within this context, if `gradient_checkpointing` is on."""
        blocks = self.engine.backbone.blocks if self.gradient_checkpointing else []
        # Only `forward` is wrapped, so the hooks that read and write latents do not run again.
        for block in blocks:
            block.forward = partial(checkpoint, without_cudnn_attention()(block.forward), use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    def training_step(self, episode: TextEpisode) -> Tensor:
        with self.saving_memory():
            return super().training_step(episode)

    def forward(self, episode: TextEpisode) -> tuple[Tensor, Tensor]:
        """Fit on the episode's examples, and return the logits and the targets of its queries.

        Nothing is cached between episodes, so gradients reach the examples' keys and values too.
        """
        fit = self._fit(episode)
        texts = [query.fields for query in fit.bound.excerpts(episode.queries.texts, self.answer_tokens)]
        if fit.task.kind.single_label:
            targets = [fit.task.classes.index(label) for label in episode.queries.labels]
            logits = fit.logits([Query(text) for text in texts])
        else:
            logits, targets = self._next_token_logits(fit, texts, episode.queries.labels)
        return logits, torch.tensor(targets, device=logits.device)

    def loss(self, episode: TextEpisode) -> Tensor:
        if not isinstance(self.aggregator, TaggerAggregator):
            return super().loss(episode)
        fit = self._fit(episode)
        texts, spans = _queries_with_spans(fit.task, episode)
        return -self.aggregator.log_likelihoods(fit.lm, fit.state, texts, spans).mean().to(self.device)

    @autocast.suspend()
    def validation_step(self, episode: TextEpisode) -> None:
        if isinstance(self.aggregator, TaggerAggregator):
            self._validate_spans(self.aggregator, episode)
        else:
            super().validation_step(episode)

    def write(self, folder: Path, with_adapter: bool = True) -> dict[str, Any]:
        engine = self.engine.with_plain_prompts if self.aggregator.prefers_plain_prompts else self.engine
        config = write_aggregator(folder, self.aggregator)
        return config | write_engine(folder, engine, with_adapter, dtype=None, route="auto")

    def _fit(self, episode: TextEpisode) -> LMPredictor:
        task = Task.parse(episode.examples.texts, episode.examples.given_labels, episode.options)
        return run_fit(self.engine, resolve(self.aggregator, task.kind), task)

    def _next_token_logits(self, fit: LMPredictor, texts: list[Fields], labels: list[Any]) -> tuple[Tensor, list[int]]:
        """Return the logits for each answer's first tokens, given the true tokens before them, and those tokens."""
        answers = fit.lm.prompter.answers.ended([str(label).strip() for label in labels])
        logits = []
        targets = []
        for step in range(self.answer_tokens):
            unfinished = [(text, answer) for text, answer in zip(texts, answers, strict=True) if len(answer) > step]
            if unfinished:
                logits.append(fit.logits([Query(text, answer[:step]) for text, answer in unfinished]))
                targets += [answer[step] for _, answer in unfinished]
        return torch.cat(logits), targets

    def _validate_spans(self, tagger: TaggerAggregator, episode: TextEpisode) -> None:
        fit = self._fit(episode)
        texts, wanted = _queries_with_spans(fit.task, episode)
        lm = fit.lm.with_cache()  # With a cache, the two calls below read each text once.
        found = [[span for span, _ in scored] for scored in tagger.extract(lm, fit.state, texts)]
        self.record_spans(tagger.log_likelihoods(lm, fit.state, texts, wanted), found, wanted)


def _lora_config(keywords: dict[str, Any]) -> LoraConfig:
    """Build PEFT's config, and refuse the options that would not work here."""
    config = LoraConfig(task_type="CAUSAL_LM", **keywords)
    if config.lora_dropout:
        raise ValueError("The LM always runs without dropout, so lora_dropout would do nothing. Leave it out.")
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} changes the base model or needs data, so its "
            "adapter could not be saved by itself. Leave it out."
        )
    return config


def _queries_with_spans(task: Task, episode: TextEpisode) -> tuple[list[str], list[list[Span]]]:
    """Return the queries' texts and their true spans. A span of a class that the examples lack has the label None."""
    index_of = {label: index for index, label in enumerate(task.classes)}
    spans = [
        [Span(span["start"], span["end"], index_of.get(span["label"])) for span in given]
        for given in episode.queries.given_labels
    ]
    texts = [text for (text,) in task.read_texts(episode.queries.texts)]
    return texts, spans
