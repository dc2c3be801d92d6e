"""The keywords of transformers that a save remembers. A save may come from a stranger, so it can set only a few."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import ConfigDict, Field, PositiveInt

from batchicl.utils.location import CONFIG, Location
from batchicl.utils.records import Record, validate
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import hub_code, keywords

_Attention = Literal["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"]
_Dtype = Literal["float16", "bfloat16", "float32", "float64", "uint8", "int8"]
# These attention kernels need no GPU.
_PORTABLE_ATTENTION = (None, "eager", "sdpa")


class _BitsAndBytes(Record):
    """These are the arguments of `BitsAndBytesConfig`. Other methods' settings can name files, data sets or classes."""

    model_config = ConfigDict(extra="forbid")

    quant_method: Literal["bitsandbytes"]
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    llm_int8_threshold: float = 6.0
    llm_int8_skip_modules: list[str] | None = None
    llm_int8_enable_fp32_cpu_offload: bool = False
    llm_int8_has_fp16_weight: bool = False
    bnb_4bit_compute_dtype: _Dtype = "float32"
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_quant_storage: _Dtype = "uint8"


class _Allowed(Record):
    """These are all the keywords that a save can set. None of them can name code, a path or a repo."""

    quantization_config: _BitsAndBytes | None = None
    attn_implementation: _Attention | None = None
    variant: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    max_position_embeddings: PositiveInt | None = None
    sliding_window: PositiveInt | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None


def to_save(engine: Engine) -> dict[str, Any] | None:
    """Return the keywords that load the engine's LM as it is now, and warn of any that a save cannot hold."""
    given = {name: value for name, value in engine.model_kwargs.items() if name not in keywords.INCIDENTAL}
    # The LM itself shows these two, also if the caller loaded it.
    given.pop("attn_implementation", None)
    given.pop("quantization_config", None)
    attention = engine.backbone.config._attn_implementation  # noqa: SLF001
    default_attention = "sdpa" if getattr(engine.backbone.base, "_supports_sdpa", False) else "eager"
    if attention != default_attention and attention in get_args(_Attention):
        given["attn_implementation"] = attention
    quantiser = getattr(engine.backbone.base, "hf_quantizer", None)
    if quantiser and not quantiser.pre_quantized:
        settings = quantiser.quantization_config.to_dict()
        given["quantization_config"] = {name: settings[name] for name in _BitsAndBytes.model_fields if name in settings}

    kept: dict[str, Any] = {}
    for name, value in given.items():
        try:
            kept |= _checked({name: value}, CONFIG)
        except ValueError:
            warnings.warn(
                f"A save cannot hold this model's {name}. Pass it again when you load the save.", stacklevel=2
            )
    return kept or None


def from_save(
    saved: Mapping[str, Any], given: Mapping[str, Any], device: torch.device, location: Location
) -> dict[str, Any]:
    """Return a save's keywords, overridden by those `given`, and without an attention kernel that cannot run here."""
    remembered = _checked(saved, f"{CONFIG} in {location}")
    kernel = remembered.get("attn_implementation")
    is_wanted = kernel not in _PORTABLE_ATTENTION and "attn_implementation" not in given
    if is_wanted and (device.type != "cuda" or hub_code.is_missing_flash_attention(kernel)):
        del remembered["attn_implementation"]
        warnings.warn(f"{location} was saved with {kernel}, which cannot run here. Going on without.", stacklevel=2)
    return remembered | dict(given)


def _checked(model_kwargs: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the keywords as JSON data, or raise if a save may not hold them."""
    if forbidden := sorted(model_kwargs.keys() - _Allowed.model_fields.keys()):
        raise ValueError(f"{source} sets {forbidden[0]!r}, which a save may not set. Delete it from model_kwargs.")
    return validate(_Allowed, model_kwargs, source).model_dump(mode="json", exclude_unset=True)
