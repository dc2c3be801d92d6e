"""Keeping out kernels from the Hub, which are code, and which the libraries fetch whatever `trust_remote_code` says."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import utils
from transformers.integrations import hub_kernels
from transformers.quantizers import AutoQuantizationConfig

# These methods of quantisation need kernels from the Hub. Weights of the first kind can be expanded instead.
_EXPANDABLE_METHODS = ("fp8", "metal", "mxfp4", "mxfp8")
_OTHER_METHODS = ("eetq", "fbgemm_fp8", "nvfp4")
# These are the ways to run experts that transformers has by itself. The others fetch a kernel at the first pass.
_LOCAL_EXPERTS = (None, "eager", "batched_mm", "grouped_mm")
_HOW_TO_ALLOW = "To allow that code, pass trust_remote_code=True (--trust-remote-code)."
# The libraries' functions are replaced for the whole process, so only one thread at a time may do that.
_REPLACING = threading.RLock()


def without_hub_kernels(config: Any, model_kwargs: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return keywords under which the model needs no kernel from the Hub, or raise if there are none.

    A checkpoint's own configuration can ask for a kernel, as the caller's keywords can.
    """
    for keyword in ("use_kernels", "kernel_config", "allow_all_kernels"):
        if model_kwargs.get(keyword):
            raise _refusal(keyword)
    for kernel in _kernels_named("attn_implementation", config, model_kwargs):
        if hub_kernels.is_kernel(kernel):
            raise _refusal(f"attn_implementation={kernel!r}")
        if is_missing_flash_attention(kernel):
            raise _refusal(f"Without a GPU and its own package, attn_implementation={kernel!r}")
    for kernel in _kernels_named("experts_implementation", config, model_kwargs):
        if kernel not in _LOCAL_EXPERTS:
            raise _refusal(f"experts_implementation={kernel!r}")
    return {**model_kwargs, **_local_quantisation(config, model_kwargs.get("quantization_config"), name)}


def is_missing_flash_attention(kernel: str | None) -> bool:
    """Tell whether the kernel is a FlashAttention that this machine lacks, and that transformers would fetch."""
    _, is_flash, release = (kernel or "").partition("flash_attention_")
    is_available = getattr(utils, f"is_flash_attn_{release}_available", None)
    return bool(is_flash) and not (is_available and is_available())


@contextmanager
def refusing_downloads() -> Iterator[None]:
    """Make this thread's requests for kernels fail, for the code that asks for one without being configured to.

    RWKV does that on a GPU, and bitsandbytes as it is imported on a CPU with bfloat16. Both then do without.
    """
    guarded_threads = {threading.get_ident()}

    def guarded(download: Callable[..., Any]) -> Callable[..., Any]:
        def request(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() in guarded_threads:
                raise _refusal("This model")
            return download(*args, **kwargs)

        return request

    kernels = import_module("kernels") if find_spec("kernels") else None
    with _REPLACING, ExitStack() as undo:
        undo.callback(guarded_threads.clear)  # a module that was imported meanwhile may keep the replacement
        for module, name in ((kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")):
            if download := getattr(module, name, None):
                undo.callback(setattr, module, name, download)
                setattr(module, name, guarded(download))
        yield


def _kernels_named(keyword: str, config: Any, model_kwargs: Mapping[str, Any]) -> list[str | None]:
    """Return the kernels that the keyword names for the model's parts, or else those that the configuration names."""
    if keyword not in model_kwargs:
        return [getattr(part, f"_{keyword}", None) for part in (config, config.get_text_config(decoder=True))]
    named = model_kwargs[keyword]
    return list(named.values()) if isinstance(named, Mapping) else [named]


def _local_quantisation(config: Any, wanted: Any, name: str) -> dict[str, Any]:
    """Return the keyword that expands a checkpoint's weights if they need a kernel from the Hub, or else nothing."""
    text_config = config.get_text_config(decoder=True)
    stored = _as_dict(getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None))
    settings = stored | _as_dict(wanted)
    method = settings.get("quant_method")
    method = getattr(method, "value", method)  # it is a member of an enumeration, unless it came from a file
    if settings.get("use_optimized_inference"):
        raise _refusal(f"The use_optimized_inference setting of {name}")
    if method in _OTHER_METHODS or (method in _EXPANDABLE_METHODS and not stored):
        raise _refusal(f"The {method} quantisation of {name}")
    if method not in _EXPANDABLE_METHODS or (wanted and settings.get("dequantize")):
        return {}
    warnings.warn(
        f"{name} is stored in {method}, whose kernels are code from the Hub. Its weights are expanded instead, which "
        f"takes more memory. {_HOW_TO_ALLOW}",
        stacklevel=2,
    )
    return {"quantization_config": AutoQuantizationConfig.from_dict(settings | {"dequantize": True})}


def _as_dict(quantisation: Any) -> dict[str, Any]:
    return quantisation.to_dict() if hasattr(quantisation, "to_dict") else dict(quantisation or {})


def _refusal(subject: str) -> ValueError:
    return ValueError(f"{subject} needs a kernel from the Hub. {_HOW_TO_ALLOW}")
