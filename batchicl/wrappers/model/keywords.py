"""The check of the keywords that `from_pretrained` passes on to transformers, which would misreport a typo."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from batchicl.options import LoadOptions

# These keywords of transformers apply to every file of a model, and not only to its weights.
FOR_ALL_FILES = frozenset({"code_revision", "force_download", "proxies"})
# These keywords say where the LM runs and how its files are read. They change its answers by rounding at most.
INCIDENTAL = (
    FOR_ALL_FILES
    | {"allow_all_kernels", "experts_implementation", "kernel_config", "kernels_mode", "use_kernels", "use_cache"}
    | {"disable_mmap", "low_cpu_mem_usage", "tqdm_class", "use_safetensors", "weights_only"}
    | {"distributed_config", "max_memory", "offload_buffers", "offload_folder", "generation_config"}
)
# Any other keyword must name a setting of the model's configuration.
_OF_THE_LOADER = INCIDENTAL | {
    "attn_implementation",
    "config",
    "fusion_config",
    "key_mapping",
    "quantization_config",
    "variant",
}
GGUF_ADVICE = "batchicl does not read GGUF files. Load the safetensors checkpoint that they were made from."
# People know these keywords from earlier releases of transformers, or for a feature that is not offered here.
_ADVICE = {
    "torch_dtype": "Pass dtype= instead.",
    "use_auth_token": "Pass token= instead.",
    "load_in_4bit": "Pass quantization_config=BitsAndBytesConfig(load_in_4bit=True) instead.",
    "load_in_8bit": "Pass quantization_config=BitsAndBytesConfig(load_in_8bit=True) instead.",
    "gguf_file": GGUF_ADVICE,
}


def stated(model_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the keywords, less those of the loader that are None. For a setting of the model, None is a value."""
    given = model_kwargs or {}
    return {name: value for name, value in given.items() if value is not None or name not in _OF_THE_LOADER}


def check_names(model_kwargs: Mapping[str, Any], config: Any) -> None:
    """Refuse a keyword that is neither the loader's nor a setting of this configuration, and suggest the nearest."""
    for name in model_kwargs:
        if name not in _ADVICE and (name in _OF_THE_LOADER or hasattr(config, name)):
            continue
        known = ["aggregator", *LoadOptions.defaults(), *sorted(_OF_THE_LOADER), *config.to_dict()]
        advice = f"It is no option of batchicl or transformers, and no setting of a {config.model_type} model."
        if nearest := get_close_matches(name, known, n=1):
            advice = f"Did you mean {nearest[0]!r}?"
        raise TypeError(f"from_pretrained() got an unexpected keyword argument {name!r}. {_ADVICE.get(name, advice)}")
