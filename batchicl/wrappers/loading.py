"""Loads a model and its tokenizer onto the best hardware at hand."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file

from batchicl.wrappers import adapters, identity
from batchicl.wrappers.backbone import check_causal_config

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def best_dtype(device: torch.device, checkpoint: torch.dtype | None = None) -> torch.dtype:
    """bfloat16 where the hardware computes in it. Emulated, it is slower than float32."""
    if checkpoint == torch.float16:
        # Trained with three more bits, a model may need them: bfloat16 noise is a third of pythia-160m's signal.
        return torch.float32 if device.type == "cpu" else torch.float16
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device)[0] >= 8
    elif device.type == "cpu":
        features = torch.cpu.get_capabilities()
        fast = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    else:
        fast = False
    return torch.bfloat16 if fast else torch.float32


class Loaded(NamedTuple):
    lm: Any
    tokenizer: Any
    origin: dict[str, Any]
    """The base model's name and commit."""


def load(
    name: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: Any,
    **hub_options: Any,
) -> Loaded:
    """`hub_options` are `revision`, `token` and `trust_remote_code`."""
    if device not in (None, "auto") and device_map is not None:
        raise ValueError("Pass device or device_map, not both.")
    place = _resolve_device(device_map if isinstance(device_map, torch.device) or device_map == "cpu" else device)
    if dtype not in (None, "auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be one of {['auto', *_DTYPES]}, not {dtype!r}.")

    # An adapter's folder has no model configuration, and usually no tokenizer.
    base, options = name, hub_options
    access: dict[str, Any] = {key: hub_options.get(key) for key in ("revision", "token")}
    if adapter_file := find_adapter_config_file(name, **access):
        adapter = json.loads(Path(adapter_file).read_bytes())
        base, options = adapter["base_model_name_or_path"], hub_options | {"revision": adapter.get("revision")}
    config = AutoConfig.from_pretrained(base, **options)
    check_causal_config(config, base)
    tokenizer = AutoTokenizer.from_pretrained(base, **options)
    dtype = best_dtype(place, config.dtype) if dtype in (None, "auto") else _DTYPES.get(str(dtype), dtype)
    device_map = place if device_map is None else device_map
    lm = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map=device_map, **options)
    if adapter_file and base != name:  # one that lies beside its base model is loaded by transformers
        lm = adapters.attach(lm, name, **access)
    return Loaded(lm, tokenizer, identity.locate(base, options.get("revision")))


def _resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return best_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA raises the latter
        raise ValueError(f"The device {device!r} is not available: {str(error).splitlines()[0]}") from error
