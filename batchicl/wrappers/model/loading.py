"""Loading an LM and its tokenizer, and PEFT adapters in PEFT's own format."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from batchicl.options import LoadOptions
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LM_CONFIG, Location, ModelRecord, is_hub_name
from batchicl.utils.records import Record, read_json, validate
from batchicl.utils.tensors import tensor_bytes
from batchicl.wrappers.model.backbone import check_causal_config
from batchicl.wrappers.model.weights import check_lm_weights

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
# NVIDIA's GPUs compute in bfloat16 natively from this major compute capability (Ampere) on.
_BFLOAT16_CAPABILITY = 8
# An error that lists every mismatched weight is cut to this many characters, to stay readable.
_MAX_ERROR_CHARACTERS = 300


def best_device() -> torch.device:
    """Return a CUDA GPU if there is one, or else Apple's GPU, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def best_dtype(device: torch.device, checkpoint: torch.dtype | None = None) -> torch.dtype:
    """Choose a dtype for the device: bfloat16 only where it is native, since emulated it is slower than float32."""
    if checkpoint == torch.float16:
        # Trained with three more bits, a model may need them: bfloat16 noise is a third of pythia-160m's signal.
        return torch.float32 if device.type == "cpu" else torch.float16
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device)[0] >= _BFLOAT16_CAPABILITY
    elif device.type == "cpu":
        features = torch.cpu.get_capabilities()
        fast = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    else:
        fast = False
    return torch.bfloat16 if fast else torch.float32


class AdapterConfig(Record):
    """This record holds as much of PEFT's adapter_config.json as shows that a file is one."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None


class Loaded(NamedTuple):
    """This is the result of loading: an LM and its tokenizer, with their origin and dtypes."""

    lm: Any
    tokenizer: Any
    origin: Location
    """The base model came from this location."""
    suggested_dtype: torch.dtype | None = None
    """This is the LM's dtype if it was chosen to suit the hardware, and None if the caller chose it."""
    checkpoint_dtype: torch.dtype | None = None
    has_base_tokenizer: bool = True
    """This is true if the tokenizer is the one that comes with the base model."""


def device_for(options: LoadOptions) -> torch.device:
    """Return the device that the options name, or else the best one. Raise if it is not available."""
    device, device_map = options.device, options.device_map
    if device not in (None, "auto") and device_map is not None:
        raise ValueError("Pass device or device_map, not both.")
    if isinstance(device_map, torch.device) or device_map == "cpu":
        return _resolve_device(device_map)
    return _resolve_device(device)


def load(location: Location, options: LoadOptions) -> Loaded:
    """Load an LM and its tokenizer. If the location holds only an adapter, load its base model and attach it."""
    place = device_for(options)
    dtype = options.dtype
    device_map = options.device_map
    if dtype not in (None, "auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be one of {['auto', *_DTYPES, 'int8']}, not {dtype!r}.")

    base = _base_of(location)
    name, access = base.for_loaders()
    keywords = access | {"trust_remote_code": options.trust_remote_code}
    with _reading(base, "configuration"):
        config = AutoConfig.from_pretrained(name, **keywords)
    check_causal_config(config, str(base))
    with _reading(base, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, **keywords)
    suggested = best_dtype(place, config.dtype) if dtype in (None, "auto") else None
    with _reading(base, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=suggested or _DTYPES.get(str(dtype), dtype),
            device_map=place if device_map is None else device_map,
            use_kernels=False,  # on a GPU they are fetched from the Hub, even for a local model
            adapter_kwargs=None if base.folder else access,  # or the search for an adapter would ignore them
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **keywords,
        )
    lm, report = loaded
    check_lm_weights(lm, report, base)
    if is_hub_name(base.name):  # rather than its path in the cache
        lm.name_or_path = lm.config.name_or_path = base.name
    if base is not location:
        lm = attach(lm, location)
    return Loaded(lm, tokenizer, base.pinned(), suggested, config.dtype)


def _base_of(location: Location) -> Location:
    """Return the base model that an adapter names, or `location` if it holds an LM, with or without an adapter."""
    path = location.file(ADAPTER_CONFIG)
    if path is None or (not is_hub_name(location.name) and location.file(LM_CONFIG)):
        return location
    adapter = validate(AdapterConfig, read_json(path), path)
    if not adapter.base_model_name_or_path:
        raise ValueError(f"{path} is damaged: it lacks base_model_name_or_path.")
    return location.other(adapter.base_model_name_or_path, adapter.revision)


@contextmanager
def _reading(location: Location, part: str) -> Iterator[None]:
    """Turn the errors that a damaged file causes into one that names the model and its part."""
    try:
        yield
    except (SafetensorError, JSONDecodeError, UnpicklingError, EOFError, KeyError, RecursionError) as error:
        raise ValueError(f"A file of the {part} in {location} is truncated or damaged: {error!r}") from error


def _resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return best_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA raises the latter
        raise ValueError(f"The device {device!r} is not available: {str(error).splitlines()[0]}") from error


def attach(lm: Any, location: Location, trainable: bool = False) -> Any:
    """Return the LM with the adapter of a folder or Hub repo. Unmatched weights raise, where PEFT would only warn."""
    from peft import PeftConfig, get_peft_model

    name, hub_options = location.for_loaders()
    config = PeftConfig.from_pretrained(name, **hub_options)
    config.inference_mode = not trainable
    config.base_model_name_or_path = lm.name_or_path
    with torch.random.fork_rng(devices=[]):
        model = get_peft_model(lm, config)
    try:
        result = model.load_adapter(name, "default", trainable, torch_device="cpu", **hub_options)
    except SafetensorError as error:
        raise ValueError(f"The adapter in {name} is truncated or damaged: {error}") from error
    except RuntimeError as error:
        reason = str(error)[:_MAX_ERROR_CHARACTERS]
        raise ValueError(f"The adapter in {name} does not fit this base model: {reason}") from error
    if not config.is_prompt_learning:
        _check_adapter_keys(name, result.unexpected_keys, result.missing_keys)
    return model.eval()


def _check_adapter_keys(name: str, unplaced: list[str], missing: list[str]) -> None:
    if unplaced:
        raise ValueError(f"{len(unplaced)} LoRA keys in {name} match nothing in the base model, such as {unplaced[0]}.")
    if missing:
        raise ValueError(f"The adapter in {name} lacks {len(missing)} of its weights, such as {missing[0]}.")


def write(lm: Any, base_model: ModelRecord, folder: Path) -> None:
    """Write the LM's active adapter to a folder in PEFT's format, naming `base_model` as its base."""
    from peft import PeftModel, get_peft_model_state_dict

    wrapped = isinstance(lm, PeftModel)  # or else transformers loaded the adapter into the LM itself
    active = lm.active_adapters if wrapped else lm.active_adapters()
    if len(active) != 1:
        raise ValueError(f"One adapter can be saved, but {active} are active. Merge them, or activate one.")
    weights = get_peft_model_state_dict(lm, adapter_name=active[0], save_embedding_layers=False)
    prefix = "" if wrapped else "base_model.model."
    (folder / ADAPTER_WEIGHTS).write_bytes(tensor_bytes({prefix + key: value for key, value in weights.items()}))
    config = copy.deepcopy(lm.peft_config[active[0]])
    config.base_model_name_or_path = base_model.name
    config.revision = base_model.revision
    config.inference_mode = True
    config.save_pretrained(folder)
