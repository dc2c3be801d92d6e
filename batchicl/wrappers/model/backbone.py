"""A Hugging Face model as the routes need it: its blocks, its limits, and a safe way to call it."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from batchicl.utils import autocast
from batchicl.wrappers.model import bnb
from batchicl.wrappers.model.int8 import Int8Linear
from batchicl.wrappers.model.int8_layers import Int8Layers

# No prompt is longer than this, even if the model allows it or states no limit. It is a rough choice, not tuned.
MAX_PROMPT_TOKENS = 16_384
# A batch holds this many tokens by default. An accelerator needs larger batches than a CPU to be kept busy.
# Both are rough choices, not tuned.
CPU_BATCH_TOKENS = 768
ACCELERATOR_BATCH_TOKENS = 8192
# A usual transformer block has this many times width² weights: 4 in its attention and 8 in its MLP.
SQUARE_MATRICES_PER_BLOCK = 12
# The pass that finds the layers with huge inputs has this many tokens. The first one, whatever it is, shows them.
PROBE_TOKENS = 4
# An error message lists at most this many of the model's module lists, to stay readable.
_MAX_NAMES_SHOWN = 8

# Hooks belong to the model, so all wrappers of one model take turns.
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


class Backbone:
    """A backbone is a causal LM with its blocks, its limits and the lock that guards its hooks."""

    def __init__(self, model: Any, blocks: str | None = None, batch_tokens: int | None = None) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise ValueError(f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.model = getattr(model, "_orig_mod", model)  # a compiled graph would not see hooks added later
        self.base: Any = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        _check_causal_model(self.base)
        self.config = self.base.config.get_text_config(decoder=True)
        self.blocks = _find_blocks(self.base, self.config, blocks)
        self.parameters = frozenset(inspect.signature(type(self.base).forward).parameters)
        # Chosen by signature, because a forward method swallows keywords that it does not know.
        self.cache_keyword = next((name for name in ("cache", "past_key_values") if name in self.parameters), None)
        self.adapters = list(getattr(self.model, "peft_config", {}).values())
        self.post_attention_modules: list[nn.Module] | None = None
        self.settings: dict[str, Any] = {"blocks": blocks, "batch_tokens": batch_tokens}
        self.adapter_off = False
        self._holds_int8 = any(isinstance(module, Int8Linear) for module in self.blocks[-1].modules())
        self.int8_layers = Int8Layers(self.blocks)
        self._exact: Backbone | None = None
        self.layers_in_8_bits = bnb.find_layers(self.model, "Linear8bitLt")
        self.layers_in_4_bits = bnb.find_layers(self.model, "Linear4bit")
        bnb.stop_repacking(self.layers_in_4_bits)
        self.token_ceiling: int | None = None  # set once a larger batch has run out of memory

    @property
    def lock(self) -> threading.RLock:
        """The lock is looked up, not stored, so that a backbone pickles and a copy locks its own model."""
        return _LOCKS.setdefault(self.base, threading.RLock())

    @property
    def device(self) -> torch.device:
        """The device is that of the input embeddings, or the CPU if they are offloaded."""
        device = self.base.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def block_device(self, layer: int) -> torch.device:
        """Return the device of a block, which need not be `device` if the model is split over several."""
        device = next(self.blocks[layer].parameters(), self.base.get_input_embeddings().weight).device
        return self.device if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def is_int8(self) -> bool:
        """This is true if the blocks' products run in int8, whether or not the model keeps its exact weights."""
        return self._holds_int8 or self._exact is not None

    @property
    def exact(self) -> "Backbone":
        """This is the backbone that `in_int8` was called on, or else this one."""
        return self._exact or self

    @property
    def dtype_name(self) -> str:
        return "int8" if self.is_int8 else str(self.dtype).removeprefix("torch.")

    @property
    def hidden_size(self) -> int:
        return getattr(self.config, "hidden_size", None) or self.base.get_input_embeddings().weight.shape[1]

    @property
    def batch_tokens(self) -> int:
        """The token budget of a batch is the caller's or the device's default, unless memory has run out under that."""
        default = CPU_BATCH_TOKENS if self.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        return self.exact.token_ceiling or self.settings["batch_tokens"] or default

    @property
    def window(self) -> int:
        """The window is the most tokens in one prompt. Dynamic RoPE starts to depend on the batch only beyond it."""
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        stated = [getattr(self.config, name, None) or 0 for name in names]
        limits = [limit for limit in stated if limit > 0]
        virtual_tokens = max((getattr(adapter, "num_virtual_tokens", 0) for adapter in self.adapters), default=0)
        return min([*limits, MAX_PROMPT_TOKENS]) - virtual_tokens

    @property
    def eos_ids(self) -> set[int]:
        """These tokens end a text, according to the model's configuration or its generation settings."""
        ids: set[int] = set()
        for config in (self.config, getattr(self.base, "generation_config", None)):
            eos = getattr(config, "eos_token_id", None)
            if isinstance(eos, int):
                ids.add(eos)
            elif eos:
                ids.update(eos)
        return ids

    @property
    def block_weights(self) -> int:
        """The blocks have about this many weights, from which reading times are estimated."""
        return SQUARE_MATRICES_PER_BLOCK * len(self.blocks) * self.hidden_size**2

    def without_adapter(self) -> "Backbone":
        """Return a backbone of the same model whose passes switch its adapter off."""
        if self.adapters and not hasattr(self.model, "disable_adapter"):
            raise ValueError("This model's adapter cannot be switched off. Evaluate its base model by itself.")
        other = copy.copy(self)
        other.adapter_off = bool(self.adapters)
        return other

    def in_int8(self) -> "Backbone":
        """Return a backbone of the same model whose passes run in int8, unless they need gradients."""
        other = copy.copy(self)
        other._exact = self.exact
        return other

    def convert_to_int8(self) -> None:
        """Replace the model's layers by their int8 forms for good, to save memory."""
        with self.exact.borrowed():
            self.int8_layers.replace(self._probe)
            # One weight that is still a view of a memory-mapped checkpoint would keep all of that file resident.
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if not tensor.untyped_storage().resizable():  # torch does not own such memory
                    tensor.data = tensor.data.clone()
        self._holds_int8 = self.exact._holds_int8 = True

    def free_weights(self) -> None:
        """Take the blocks apart and empty the other weights, which frees the model's memory. It cannot run again."""
        with self.lock:
            self.int8_layers.forget()
            for block in self.blocks:
                block._modules.clear()
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                tensor.data = tensor.data.new_empty(0)

    @torch.no_grad()
    def _probe(self) -> None:
        """Run the model on a few tokens from the middle of its vocabulary, where no control tokens lie."""
        vocabulary = self.base.get_input_embeddings().weight.shape[0]
        input_ids = torch.arange(PROBE_TOKENS, device=self.device)[None] + vocabulary // 4
        with torch._C.DisableTorchFunction():  # a route may have overridden attention already, for its own batch
            self.forward(input_ids, torch.ones_like(input_ids))

    @contextmanager
    def _adapter_disabled(self) -> Iterator[None]:
        trainable = [(weight, weight.requires_grad) for weight in self.model.parameters()]  # PEFT would change that
        try:
            with self.model.disable_adapter():
                yield
        finally:
            for weight, before in trainable:
                weight.requires_grad_(before)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lock the model, turn dropout off and let any int8 layers stand in. Afterwards, the model is as it was."""
        stands_in = self._exact is not None and not (self.exact._holds_int8 or torch.is_grad_enabled())
        adapter_switch = self._adapter_disabled() if self.adapter_off else nullcontext()
        with self.lock, adapter_switch, bnb.unrounded_inputs(self.layers_in_8_bits):
            training = [module for module in self.model.modules() if module.training]
            for module in training:
                module.training = False
            try:
                with self.int8_layers.standing_in(self._probe) if stands_in else nullcontext():
                    yield
            finally:
                for module in training:
                    module.training = True

    def forward(self, input_ids: Tensor, attention_mask: Any, cache: Any = None, **others: Any) -> Any:
        """Call the model once. The caller must be inside `borrowed`."""
        if cache is not None and self.cache_keyword:
            others[self.cache_keyword] = cache
        others |= {"use_cache": cache is not None, "return_dict": True}
        with autocast.resume(self.device, self.dtype), without_cudnn_attention():
            return self.model(input_ids=input_ids, attention_mask=attention_mask, **others)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch from computing attention with cuDNN's kernel, which it prefers from Hopper on.

    That kernel builds a plan for each new shape, which nearly every pass here has. Under a mask, its gradients can
    also be NaN.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def check_causal_config(config: Any, name: str) -> None:
    """Refuse encoders and encoder-decoders, which transformers would load as causal LMs with untrained parts."""
    is_masked_type = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_set_to_decode = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_encoder = is_masked_type and not is_set_to_decode
    if is_encoder or getattr(config, "is_encoder_decoder", False):
        kind = "encoder" if is_encoder else "encoder-decoder"
        raise ValueError(
            f"{name} is not a causal language model: it is an {kind} "
            f"of type {config.model_type!r}. Use a decoder such as HuggingFaceTB/SmolLM2-360M."
        )


def _check_causal_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        hint = " To load one by name, use AutoBatchICL.from_pretrained." if isinstance(model, str) else ""
        raise TypeError(f"Expected a Hugging Face causal language model, not {name}.{hint}")
    check_causal_config(model.config, name)
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and not model.can_generate():
        raise ValueError(f"{name} is not a causal language model. Load it with AutoModelForCausalLM.")


def _find_blocks(model: nn.Module, config: Any, path: str | None) -> list[nn.Module]:
    """Return the modules of the list at `path`, or else of the one list that is as long as the model is deep."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    shown_names = list(lists)[:_MAX_NAMES_SHOWN]
    if path is not None:
        if path not in lists:
            raise ValueError(f"blocks={path!r} is not a ModuleList of the model. It has {shown_names}.")
        return list(lists[path])

    depth = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)
    candidates = [name for name, module in lists.items() if len(module) == depth]
    # Experts nest inside the blocks, and a vision tower may be as deep as the text model.
    outermost = [name for name in candidates if not any(name.startswith(other + ".") for other in candidates)]
    of_text_model = [name for name in outermost if name.endswith("language_model.layers")]
    found = of_text_model or outermost
    if len(found) != 1:
        raise ValueError(f"Cannot tell which modules are the model's blocks. Pass blocks= one of {shown_names}.")
    return list(lists[found[0]])
