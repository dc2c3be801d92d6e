"""The routes that a model's configuration rules out. A short trial cannot see faults that begin in long prompts."""

from typing import Any

import torch
from transformers import DynamicCache

from batchicl.wrappers.model import int8
from batchicl.wrappers.model.backbone import Backbone

# A model with fewer weights than this in its blocks is quick enough as it is. It is a rough choice.
MIN_INT8_WEIGHTS = 50_000_000
# For these model types, the tests show that the sliding window is the one that `PackedBatch` builds from positions.
SLIDING_TYPES = frozenset(
    {"cohere2", "exaone4", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text", "gpt_oss"}
    | {
        "ministral",
        "mistral",
        "mixtral",
        "olmo3",
        "phi3",
        "phimoe",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
    }
)
# For these model types, the tests show that recurrent state carries over into a pass of several tokens. In others it
# is dropped, and in half precision that error can hide in a trial's rounding noise.
RECURRENT_TYPES = frozenset({"lfm2", "qwen3_5_text", "qwen3_next"})

# These classes of cache layer hold nothing but keys and values.
_KEY_VALUE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
# A setting with one of these words in its name may make attention depend on a token's place in the batch row, rather
# than on its position id. The harmless settings only say which layers have a sliding window.
_LOCAL_ATTENTION_WORDS = ("window", "attention_chunk", "alibi")
_HARMLESS_SETTINGS = {"max_window_layers", "use_sliding_window", "sliding_window_pattern", "_sliding_window_pattern"}


def why_not_cached(backbone: Backbone) -> str | None:
    """Return the reason that the configuration rules out the cached route, or None if it does not."""
    if backbone.cache_keyword is None:
        return "the model takes no standard cache"
    for adapter in backbone.adapters:
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "its PEFT adapter acts on the prompt as a whole"
    if _has_other_state(backbone) and backbone.config.model_type not in RECURRENT_TYPES:
        return "it has recurrent or compressed state that is not known to continue exactly"
    return None


def why_not_packed(backbone: Backbone) -> str | None:
    """Return the reason that the configuration rules out the packed route, or None if it does not."""
    config = backbone.config
    if reason := why_not_cached(backbone):
        return reason
    if _has_other_state(backbone):
        return "it has recurrent layers"
    if "position_ids" not in backbone.parameters:
        return "it takes no position ids"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"{config._attn_implementation} takes no additive mask"
    harmless = _HARMLESS_SETTINGS | ({"sliding_window"} if config.model_type in SLIDING_TYPES else set())
    for name, value in config.to_dict().items():
        if value and name not in harmless and any(word in name for word in _LOCAL_ATTENTION_WORDS):
            return f"its {name} setting is not known to follow position ids"
    return None


def sliding_window(config: Any) -> int | None:
    """Return the length of the model's sliding window, or None if no layer has one."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types is not None and "sliding_attention" not in layer_types:
        return None
    return getattr(config, "sliding_window", None) or None


def rope_switch(config: Any) -> int | None:
    """Return the length beyond which LongRoPE turns every position differently, cached ones too, or else None."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope" or "long_mscale" in settings:
            return settings["original_max_position_embeddings"]
    return None


def _has_other_state(backbone: Backbone) -> bool:
    """Return whether the model carries state other than keys and values, as recurrent layers do."""
    if getattr(backbone.base, "_is_stateful", False):
        return True
    try:
        layers = DynamicCache(config=backbone.base.config).layers
    except KeyError:  # a type of layer that only the model's own cache class knows
        return True
    return any(type(layer).__name__ not in _KEY_VALUE_LAYERS for layer in layers)


def suits_int8(backbone: Backbone) -> bool:
    """Return whether int8 can run this model, and would save time."""
    if not int8.saves_time(backbone.device):
        return False
    layers = backbone.int8_layers
    has_usual_dtype = backbone.dtype in (torch.float32, torch.bfloat16)
    is_whole_on_cpu = all(weight.is_cpu for weight in backbone.model.parameters())
    return has_usual_dtype and is_whole_on_cpu and layers.weights >= MIN_INT8_WEIGHTS and layers.are_most_weights
