"""Loading an LM and its tokenizer, and PEFT adapters in PEFT's own format."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from json import JSONDecodeError
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.quantizers import AutoQuantizationConfig

from batchicl.options import LoadOptions
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LM_CONFIG, Location, ModelRecord, is_hub_name
from batchicl.utils.records import Record, read_json, validate
from batchicl.utils.tensors import tensor_bytes
from batchicl.wrappers.model import hub_code, keywords, vocabulary
from batchicl.wrappers.model.adapter_names import PEFT_PREFIX, rename_for
from batchicl.wrappers.model.backbone import check_causal_config
from batchicl.wrappers.model.weights import check_lm_weights

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
AS_STORED = object()
"""As a dtype, this is the best one for the device, except that a checkpoint in bfloat16 is not widened on loading.

Its weights then stay in their file's pages, and can be converted one by one. `widen` finishes the job.
"""
# NVIDIA's GPUs compute in bfloat16 natively from this major compute capability (Ampere) on.
_BFLOAT16_CAPABILITY = 8
# An error that lists every mismatched weight is cut to this many characters, to stay readable.
_MAX_ERROR_CHARACTERS = 300
# With the embeddings, PEFT writes a second copy of these weights under a name that it never reads.
_SPARE_COPIES = (".modules_to_save.weight", ".modules_to_save.bias", "lm_head.token_adapter.trainable_tokens_delta")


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


class MissingPackage(ImportError, ValueError):
    """A model needs a package that is not installed. That is bad input to a command, and not a bug."""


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
    model_kwargs: dict[str, Any] | None = None
    """These keywords were given for transformers."""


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
    if dtype not in (None, "auto", AS_STORED, *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be one of {['auto', *_DTYPES, 'int8']}, not {dtype!r}.")

    base = _base_of(location)
    model_kwargs = keywords.stated(options.model_kwargs)
    for_all_files = {name: model_kwargs[name] for name in keywords.FOR_ALL_FILES & model_kwargs.keys()}
    for_all_files["trust_remote_code"] = options.trust_remote_code
    config = _load_config(base, model_kwargs.get("config"), **for_all_files)
    loader = _loader_for(config, base)
    keywords.check_names(model_kwargs, config)
    for_weights = _keywords_for_weights(model_kwargs, config, base, options.trust_remote_code) | for_all_files

    tokenizer = base_tokenizer = load_tokenizer(base, **for_all_files)
    if base is not location:
        with _reading(location, "tokenizer"):
            tokenizer = vocabulary.adapters_tokenizer(location, base_tokenizer, config=config, **for_all_files)

    name, access = base.for_loaders()
    suggested = best_dtype(place, config.dtype) if dtype in (None, "auto", AS_STORED) else None
    if dtype is AS_STORED and config.dtype == torch.bfloat16:
        suggested = torch.bfloat16
    wanted_dtype = suggested or _DTYPES.get(str(dtype), dtype)
    with _reading(base, "weights"), nullcontext() if options.trust_remote_code else hub_code.refusing_downloads():
        lm, report = loader.from_pretrained(
            name,
            dtype=wanted_dtype,
            device_map=place if device_map is None else device_map,
            adapter_kwargs=None if base.folder else access,  # or the search for an adapter would ignore them
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **access,
            **for_weights,
        )
    check_lm_weights(lm, report, base)
    if not suggested and getattr(lm, "is_quantized", False) and lm.dtype != wanted_dtype:
        warnings.warn(f"{base} is quantised, so it runs in {lm.dtype} and not in {wanted_dtype}.", stacklevel=2)
    if is_hub_name(base.name):  # rather than its path in the cache
        lm.name_or_path = lm.config.name_or_path = base.name
    if base is not location:
        # Some base models come with more tokens than embeddings, and an adapter that adds none leaves that so.
        if len(tokenizer) > max(len(base_tokenizer), vocabulary.embedded_tokens(lm)):
            vocabulary.resize(lm, len(tokenizer))
        lm = attach(lm, location)
    return Loaded(lm, tokenizer, base.pinned(), suggested, config.dtype, base is location, model_kwargs)


def widen(lm: Any) -> None:
    """Convert an LM's remaining weights to float32, and make its configuration say so."""
    lm.float()
    lm.config.dtype = torch.float32


def load_tokenizer(location: Location, **options: Any) -> Any:
    """Load the tokenizer of the LM at a location, with keywords for transformers."""
    name, access = location.for_loaders()
    with _reading(location, "tokenizer"):
        return AutoTokenizer.from_pretrained(name, **access, **options)


def _load_config(base: Location, given: Any, **options: Any) -> Any:
    """Return the configuration that the caller has `given` or named, or else the checkpoint's own."""
    suffixes = {path.suffix.lower() for path in base.folder.glob("*")} if base.folder else set()
    if ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}:
        raise ValueError(f"{base} has its weights only as GGUF. {keywords.GGUF_ADVICE}")
    if hasattr(given, "model_type"):
        return given
    name, access = base.for_loaders()
    try:
        with _reading(base, "configuration"):
            return AutoConfig.from_pretrained(given or name, **access, **options)
    except ValueError as error:
        if base.folder is None and base.file(LM_CONFIG) is None:  # on the Hub, that is the mark of a GGUF repo
            raise ValueError(f"{base} has no {LM_CONFIG}, so it may hold only GGUF. {keywords.GGUF_ADVICE}") from error
        raise


def _loader_for(config: Any, base: Location) -> Any:
    """Return the auto class that loads this type of model as one that continues a text, or raise if none does."""
    check_causal_config(config, str(base))
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        # Without an image, such a class runs only its text model. One that cannot do without takes the image first.
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        _, first_argument, *_ = inspect.signature(model_class.forward).parameters
        if first_argument == "input_ids":
            return AutoModelForImageTextToText
    raise ValueError(
        f"{base} is not a causal language model: its type, {config.model_type!r}, has no LM that runs on text alone. "
        "Use a decoder such as HuggingFaceTB/SmolLM2-360M."
    )


def _keywords_for_weights(model_kwargs: dict[str, Any], config: Any, base: Location, trusted: bool) -> dict[str, Any]:
    """Return the caller's keywords as transformers needs them. Only a `trusted` model may use kernels from the Hub."""
    # By default, transformers fetches kernels on a GPU, even for a local model.
    for_weights = {"use_kernels": "kernel_config" in model_kwargs, **model_kwargs}
    quantisation = model_kwargs.get("quantization_config")
    if isinstance(quantisation, dict):
        for_weights["quantization_config"] = AutoQuantizationConfig.from_dict(quantisation)
    return for_weights if trusted else hub_code.without_hub_kernels(config, for_weights, str(base))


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
    """Turn the errors that a damaged file or a missing package causes into one that names the model and its part."""
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise MissingPackage(f"A package that is needed for the {part} of {location} is missing. {reason}") from error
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
    from peft import PeftConfig, get_peft_model, load_peft_weights

    name, hub_options = location.for_loaders()
    config = PeftConfig.from_pretrained(name, **hub_options)
    config.inference_mode = not trainable
    config.base_model_name_or_path = lm.name_or_path
    try:
        stored = load_peft_weights(name, device="cpu", **hub_options)
    except SafetensorError as error:
        raise ValueError(f"The adapter in {name} is truncated or damaged: {error}") from error
    weights = rename_for(lm, config, stored)
    vocabulary.make_room(lm, config, weights)
    with torch.random.fork_rng(devices=[]), hub_code.refusing_downloads():  # PEFT imports bitsandbytes
        model = get_peft_model(lm, config)
    with ExitStack() as cleanup:
        source = name
        if weights is not stored:  # PEFT reads only from a path
            source, hub_options = cleanup.enter_context(TemporaryDirectory()), {}
            Path(source, ADAPTER_WEIGHTS).write_bytes(tensor_bytes(weights))
        try:
            result = model.load_adapter(source, "default", trainable, torch_device="cpu", **hub_options)
        except KeyError as error:
            raise ValueError(f"The adapter in {name} lacks its weight {error}.") from error
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
            raise ValueError(f"The adapter in {name} does not fit this base model: {reason}") from error
    if not config.is_prompt_learning:
        unplaced = [key for key in result.unexpected_keys if not key.endswith(_SPARE_COPIES)]
        _check_adapter_keys(name, unplaced, result.missing_keys)
    return model.eval()


def _check_adapter_keys(name: str, unplaced: list[str], missing: list[str]) -> None:
    if unplaced:
        raise ValueError(f"{len(unplaced)} LoRA keys in {name} match nothing in the base model, such as {unplaced[0]}.")
    if missing:
        raise ValueError(f"The adapter in {name} lacks {len(missing)} of its weights, such as {missing[0]}.")


def write(lm: Any, base_model: ModelRecord, folder: Path) -> None:
    """Write the LM's active adapter to a folder in PEFT's format, naming `base_model` as its base.

    The LM's embeddings go with it if they are not the base model's.
    """
    from peft import PeftModel, get_peft_model_state_dict

    wrapped = isinstance(lm, PeftModel)  # or else transformers loaded the adapter into the LM itself
    active = lm.active_adapters if wrapped else lm.active_adapters()
    if len(active) != 1:
        raise ValueError(f"One adapter can be saved, but {active} are active. Merge them, or activate one.")
    has_own_embeddings = vocabulary.has_own_embeddings(lm, base_model)
    weights = get_peft_model_state_dict(lm, adapter_name=active[0], save_embedding_layers=has_own_embeddings)
    prefix = "" if wrapped else PEFT_PREFIX
    (folder / ADAPTER_WEIGHTS).write_bytes(tensor_bytes({prefix + key: value for key, value in weights.items()}))
    config = copy.deepcopy(lm.peft_config[active[0]])
    config.base_model_name_or_path = base_model.name
    config.revision = base_model.revision
    config.inference_mode = True
    config.save_pretrained(folder)
