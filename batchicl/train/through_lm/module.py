"""The module that trains any aggregator, and optionally a LoRA adapter, by backpropagation through the LM."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from peft import LoraConfig
from torch import Tensor

from batchicl.aggregators import Aggregator
from batchicl.aggregators.choice import check_choice, import_choice, resolve
from batchicl.aggregators.registry import known
from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor, run_fit
from batchicl.options import DEFAULT_MODEL
from batchicl.protocol import Query
from batchicl.task.inputs import WrongTypeError
from batchicl.task.span_forms import Span
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.train.base_module import AggregatorModule, load_model
from batchicl.train.through_lm.data import TextEpisode, TextEpisodes
from batchicl.train.through_lm.lora import lora_config, with_trainable_adapter
from batchicl.train.through_lm.placement import loading_device, training_dtype
from batchicl.utils import autocast
from batchicl.utils.location import ADAPTER_WEIGHTS, Location
from batchicl.wrappers.model import identity, loading, memory
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.twins import twin_of
from batchicl.wrappers.training import checkpointed

_NO_INT8 = "An LM in int8 cannot be trained through. Train in another dtype, then load in int8."


class LMModule(AggregatorModule):
    """A Lightning module that trains on `TextEpisodes`, through the same `fit` and `forward` that predict.

    It trains a copy of the aggregator, and shares the LM's weights without changing them. `to_model` gives the result.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of an LM.
        aggregator: An `Aggregator`, a registered name, or module:Class. By default it is the model's, where "auto"
            stands for the reader. For an LM that is given by its name, the default is "attention".
        loss: A function from an episode's logits [queries, candidates] and targets [queries] to the scalar that
            training lowers. By default it is the cross-entropy, which is what validation measures in any case.
        lora: Keywords for PEFT's LoraConfig, which applies to the LM's blocks alone. If the model has an adapter, that
            is trained further instead. Without this argument the LM stays as it is.
        lora_learning_rate: The peak of the adapter's learning rate.
        answer_tokens: In generation, how many of each answer's first tokens are trained on.
        gradient_checkpointing: Whether each block runs again in the backward pass, which saves most of the memory. It
            is switched on by itself if an episode runs out of memory.
        dtype: For an LM that is given by its name, the dtype of the frozen weights; "auto" is bfloat16 where the
            device has it. Trained weights are float32.
        chat: For such an LM, whether to use the chat template. The default is that of `from_pretrained`.
        model_kwargs: For such an LM, further keywords of `from_pretrained`, such as `quantization_config`.
        **settings: `learning_rate` is the peak of a one-cycle schedule, `weight_decay` is that of AdamW, and `options`
            changes the aggregator's. With the name of an LM, a named aggregator has initial weights, unless
            `start_from` is "shipped" or names a saved model.

    Example:
        >>> module = LMModule(model, learning_rate=1e-3)
    """

    data_class = TextEpisodes

    def __init__(
        self,
        base_model: str | LMModel = DEFAULT_MODEL,
        aggregator: str | Aggregator | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        lora: dict[str, Any] | None = None,
        lora_learning_rate: float = 3e-4,
        answer_tokens: int = 3,
        gradient_checkpointing: bool = False,
        dtype: str = "auto",
        chat: bool | None = None,
        model_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(base_model=base_model, **settings)
        self.own_loss = loss
        self.lora_learning_rate = lora_learning_rate
        self.answer_tokens = answer_tokens
        self.gradient_checkpointing = gradient_checkpointing
        self._adapter_is_undone = False
        self._device_chooses_dtype = self.given_model is None and dtype == "auto"

        # The settings are checked before the LM loads, which may take minutes.
        built = self._build_aggregator(aggregator)
        if lora is None and not any(weight.requires_grad for weight in built.parameters()):
            raise ValueError(
                f"{type(built).__name__} has no weights to train. Choose another aggregator, or set lora (model.lora)."
            )
        if loss is not None and not callable(loss):
            raise WrongTypeError(f"loss is a function of the logits and the targets, not {loss!r}.")
        adapter_config = None if lora is None else lora_config(lora)
        if gradient_checkpointing and getattr(built.config, "site", "block") != "block":
            raise ValueError("gradient_checkpointing needs site='block'.")
        if self.given_model is None:
            self._model = self._load_model(dtype, chat, model_kwargs or {})
        elif dtype != "auto" or chat is not None or model_kwargs:
            raise ValueError("The model is loaded already, so give dtype, chat and model_kwargs to from_pretrained.")

        self._take_lm(self.frozen_model(), adapter_config)
        backbone = self.engine.backbone
        identity.check_same(built.saved_for, backbone)
        wanted = built.options_for_training(len(backbone.blocks), backbone.hidden_size)
        changed = {name: value for name, value in wanted.items() if getattr(built.config, name) != value}
        self.aggregator = built.with_options(**changed) if changed else built

    def _build_aggregator(self, choice: str | Aggregator | None) -> Aggregator:
        """Return the module's own aggregator, in training mode."""
        if choice is None:
            choice = "attention" if self.given_model is None else "auto"
        check_choice(choice)
        if choice == "auto":
            given = self.given_aggregator()
            choice = "reader" if given is None else given
        if isinstance(choice, Aggregator):
            return self.copy_to_train(choice)

        name, _, context = import_choice(choice).partition(":")
        if context:
            self.options = {"context": context} | self.options
        cls = known()[name]
        start = self.saved_start()
        # An adapter for generation or spans is saved with the aggregator of that kind of task, not with `name`'s.
        saved_name = getattr(start.config.aggregator, "name", None) if start else None
        if saved_name in ("nearest", "tagger") and saved_name != name:
            return cls.default().train()
        return self.build(cls)

    def _load_model(self, dtype: str, chat: bool | None, model_kwargs: dict[str, Any]) -> LMModel:
        """Load the LM in the dtype in which it will be trained, with the start's adapter if there is one."""
        if dtype == "int8":
            raise ValueError(_NO_INT8)
        name = self.base_model
        options: dict[str, Any] = {"chat": chat, "dtype": dtype}
        self._base = Location(name)
        start = self.saved_start()
        if start and start.has(ADAPTER_WEIGHTS):
            name = str(self.start_from)
            if self.base_model == DEFAULT_MODEL:  # An adapter knows its own LM.
                record = start.config.base_model
                self._base = Location(record.name, record.revision, record.subfolder)
            else:
                options["base_model"] = self.base_model
        if dtype == "auto":
            options["dtype"] = training_dtype(loading.best_device(), self._base)
        if "device_map" not in model_kwargs:
            options["device"] = loading_device()
        return load_model(name, **options | model_kwargs)

    def _take_lm(self, model: LMModel, adapter_config: LoraConfig | None) -> None:
        """Set up the module's own LM and engine, with the adapter to train if there is one."""
        given = model.engine.backbone
        if given.is_int8:
            raise ValueError(_NO_INT8)
        if {weight.device for weight in given.model.parameters()} != {given.device}:
            raise ValueError("Lightning trains an LM on one device, and this one is spread over several or offloaded.")

        # Lightning moves what it trains, and PEFT rebuilds it. An LM that was loaded here is nobody else's.
        lm = given.model.requires_grad_(False).eval() if self.given_model is None else twin_of(given.model)
        if given.adapter_off:
            lm = lm.unload()
        self.continues_adapter = bool(given.adapters) and not given.adapter_off
        """This says whether the start has an adapter already."""
        if adapter_config is not None:
            lm = with_trainable_adapter(Backbone(lm, given.settings["blocks"]), adapter_config)
        self.lm = lm

        self._route = model.engine.settings["route"]
        # A cache that a block has filled would not be there when the block runs again.
        route = "plain" if self.gradient_checkpointing else self._route
        self.engine = model.engine.on_twin(lm, route, progress=False)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # The encoder and the best dtype depend on the device, which is known only now.
        device = self.trainer.strategy.root_device
        encoder = self.encoder()
        if encoder and self.engine.encoder is None:
            self.engine.encoder = self.load_encoder(encoder, device)
        if self._device_chooses_dtype and device.type != loading.best_device().type:
            self.cast_frozen(training_dtype(device, self._base))

    def cpu(self) -> Self:
        """Stay on the device. Lightning calls this after each stage, which would copy the LM. `to("cpu")` does move."""
        return self

    def on_fit_start(self) -> None:
        # Lightning warns of any part that is in eval mode just before `on_train_start`. No step runs in between.
        self.lm.train()

    def on_train_start(self) -> None:
        self.lm.eval()
        self._adapter_is_undone = False
        super().on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        has_logits = isinstance(batch, TextEpisode) and not isinstance(self.aggregator, TaggerAggregator)
        if self.own_loss is not None and not has_logits:
            raise ValueError("A loss of your own needs few-shot episodes of classification or generation.")

    def cast_frozen(self, dtype: torch.dtype) -> None:
        self._device_chooses_dtype = False
        for name, tensor in (*self.lm.named_parameters(), *self.lm.named_buffers()):
            # Rotary frequencies stay in float32, as when a model is loaded in half precision.
            if tensor.is_floating_point() and not tensor.requires_grad and "inv_freq" not in name:
                tensor.data = tensor.data.to(dtype)

    def parameter_groups(self) -> list[dict[str, Any]]:
        adapter = [weight for weight in self.lm.parameters() if weight.requires_grad]
        return [*super().parameter_groups(), {"params": adapter, "lr": self.lora_learning_rate}]

    @autocast.suspend()
    def training_step(self, episode: TextEpisode) -> Tensor:
        def compute() -> Tensor:
            with checkpointed(self.engine.backbone) if self.gradient_checkpointing else nullcontext():
                return self.loss(episode)

        loss = memory.attempt(compute)
        if loss is None and self._can_start_checkpointing():
            self.engine.warn_once("An episode ran out of memory, so training goes on with gradient checkpointing.")
            self.gradient_checkpointing = True
            self.engine = self.engine.on_twin(self.lm, "plain", progress=False)
            loss = memory.attempt(compute)
        if loss is None:
            raise MemoryError("An episode does not fit in memory. Lower shots, max_classes or queries.")
        self.log_training_loss(loss, "log_loss" if self.own_loss is None else "loss")
        return loss

    def _can_start_checkpointing(self) -> bool:
        """Tell whether checkpointing is off and would be exact, which it is not if a latent is written in a block."""
        has_hooks_in_blocks = self.engine.backbone.post_attention_modules is not None
        return not self.gradient_checkpointing and not has_hooks_in_blocks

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
        if self.own_loss is not None:
            loss = self.own_loss(*self(episode))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ValueError("loss must return a tensor with one number, such as the mean over the queries.")
            return loss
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

    def restore(self, start: dict[str, Tensor]) -> None:
        super().restore(start)
        self._adapter_is_undone = not self.continues_adapter

    def to_model(self) -> LMModel:
        """Return the result of training as an unfitted `AutoBatchICL`, which further training does not change.

        It has a copy of the aggregator and of any adapter, and shares the LM's other weights. After training on one
        task, it has that task's wording. It also knows which rows were trained on, so that `evaluate` leaves them out.

        Returns:
            A model to fit, evaluate, save or push.

        Example:
            >>> LMModule(model).to_model().fit(texts, labels)
        """
        lm = twin_of(self.lm, copied=[weight for weight in self.lm.parameters() if weight.requires_grad])
        if self.engine.backbone.adapters and self._adapter_is_undone:
            lm = lm.unload()
        # The weights suit the prompts that they were trained on, so the result states whether those were chats.
        chat = (self.engine.with_plain_prompts if self.aggregator.prefers_plain_prompts else self.engine).chat
        model = self.frozen_model()
        model.lm = lm
        model.engine = self.engine.on_twin(lm, self._route, model.progress, chat)
        if self.given_model is None:  # Half precision was chosen for training, and is left to the next machine.
            model.engine.suggested_dtype = model.engine.backbone.dtype
        return self.as_result(model)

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


def _queries_with_spans(task: Task, episode: TextEpisode) -> tuple[list[str], list[list[Span]]]:
    """Return the queries' texts and their true spans. A span of a class that the examples lack has the label None."""
    index_of = {label: index for index, label in enumerate(task.classes)}
    spans = [
        [Span(span["start"], span["end"], index_of.get(span["label"])) for span in given]
        for given in episode.queries.given_labels
    ]
    texts = [text for (text,) in task.read_texts(episode.queries.texts)]
    return texts, spans
