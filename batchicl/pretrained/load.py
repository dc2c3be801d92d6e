"""From a name to a loaded LM, and from a save to its aggregator, encoder and state."""

import copy
import json
import os
import warnings
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from batchicl.options import DEFAULT_ENCODER, ENCODER_REVISION, NO_ENCODER, LoadOptions
from batchicl.pretrained import model_kwargs
from batchicl.saved.folder import STATE, TOKENIZER, SavedFolder
from batchicl.saved.schema import Settings, TokenizerFile
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location, ModelRecord, is_hub_name
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, int8, lent, loading
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder
from batchicl.wrappers.model.loading import AdapterConfig
from batchicl.wrappers.model.origin import find_origin
from batchicl.wrappers.text.tokenizer import sample_tokens


def find_base(location: Location, saved: SavedFolder | None, options: LoadOptions) -> tuple[Location, LoadOptions]:
    """Return where the LM is, and the options with a save's settings filled in. No weights are read."""
    if saved is None:
        if options.base_model is not None:
            raise ValueError(f"base_model= is for a saved batchicl model, and {location} is not one.")
        return location, options
    if saved.is_student:
        raise ValueError(
            f"{location} is a student, which has no LM. Load it with batchicl.Student.from_pretrained, or use "
            "batchicl predict, score or serve."
        )
    settings = saved.config.settings
    if options.lends_lm:
        return _find_lent_base(location, saved, options)
    options = _with_saved_settings(options, settings)
    if settings.model_kwargs:
        device = loading.device_for(options)
        merged = model_kwargs.from_save(settings.model_kwargs, options.model_kwargs or {}, device, location)
        options = replace(options, model_kwargs=merged)
    if options.base_model is not None:
        return location.other(os.fspath(options.base_model)), options
    base = saved.config.base_model
    if saved.config.lm_was_changed:
        raise ValueError(
            f"{location} was saved with an LM whose weights had been changed since it was loaded from {base.name!r}. "
            "Pass that LM, or a folder with it, as base_model=."
        )
    if not is_hub_name(base.name) and not os.path.isdir(base.name):
        raise ValueError(f"The base model of {location}, {base.name!r}, is not here. Pass base_model=.")
    return location.other(base.name, base.revision, base.subfolder), options


def _find_lent_base(location: Location, saved: SavedFolder, options: LoadOptions) -> tuple[Location, LoadOptions]:
    """Return where a loaded LM came from, and the options for it. No option, saved or given, may change that LM."""
    lm, _ = lent.split(options.base_model)
    backbone = Backbone(lm, options.blocks or saved.config.settings.blocks)
    changes = [*(options.model_kwargs or ())]
    if options.device_map is not None:
        changes.append("device_map")
    elif options.device not in (None, "auto") and loading.device_for(options) != backbone.device:
        changes.append("device")
    if options.dtype not in (None, "auto", backbone.dtype, backbone.dtype_name):
        changes.append("dtype")
    if changes:
        raise ValueError(f"An LM that is passed as base_model is used as it is, so leave out {changes[0]}=.")
    options = _with_saved_settings(
        replace(options, device=backbone.device, dtype=backbone.dtype), saved.config.settings
    )

    record = saved.config.base_model
    if backbone.base.name_or_path not in ("", record.name):
        record = ModelRecord(name=backbone.base.name_or_path, revision=None)
    return replace(location, name=record.name, revision=record.revision, subfolder=record.subfolder, held=None), options


def _with_saved_settings(options: LoadOptions, settings: Settings) -> LoadOptions:
    """Return the options with the saved settings wherever the caller left the default."""
    kept = settings.model_fields_set - {"model_kwargs", "offers_int8"}  # those have rules of their own
    unset = [name for name in kept if getattr(options, name) in (None, "auto")]
    if settings.dtype == "int8" and "dtype" in unset:
        with_device = options
        if not options.device:
            with_device = replace(options, device=None if options.device_map else "cpu")
        if options.dtype == "auto" or not int8.can_run(loading.device_for(with_device)):
            unset.remove("dtype")  # the hardware chooses instead
    return replace(options, **{name: getattr(settings, name) for name in unset})


def load_lm(base: Location, saved: SavedFolder | None, options: LoadOptions) -> loading.Loaded:
    """Load the LM and its tokenizer, with the adapter and the tokenizer of the save if it has them."""
    if options.dtype in ("int8", torch.int8):
        return _load_in_int8(base, saved, options)
    if saved is None:
        return loading.load(base, options)

    has_adapter = saved.has(ADAPTER_WEIGHTS)
    if has_adapter:  # reading its files now reports any damage before the LM is loaded
        saved.json(ADAPTER_CONFIG, AdapterConfig)
        saved.tensors(ADAPTER_WEIGHTS)
    loaded = _take_lent_lm(base, saved, options) if options.lends_lm else loading.load(base, options)
    backbone = Backbone(loaded.lm, options.blocks)
    if has_adapter or options.base_model is None:
        identity.check_same(saved.config.base_model, backbone)

    record = saved.config.tokenizer
    if record and not identity.difference(saved.config.base_model, backbone):
        if saved.has(TOKENIZER):
            loaded = loaded._replace(tokenizer=_load_tokenizer(saved), has_base_tokenizer=False)
        loaded.tokenizer.chat_template = record.chat_template
        if record.sample != sample_tokens(loaded.tokenizer):
            warnings.warn(
                f"{saved.location} was saved with another tokenizer than that of {base}, so its answers "
                "may differ. Save the LM and your tokenizer in one folder, and pass that as base_model=.",
                stacklevel=2,
            )
    if has_adapter:
        with saved.copy_of_adapter() as adapter:
            return loaded._replace(lm=loading.attach(loaded.lm, adapter))
    return loaded


def _load_in_int8(base: Location, saved: SavedFolder | None, options: LoadOptions) -> loading.Loaded:
    """Load the LM with its blocks' linear layers in int8, and all the rest in the dtype that suits the CPU."""
    options = replace(options, dtype=loading.AS_STORED, device=options.device or "cpu")
    device = loading.device_for(options)
    if not int8.can_run(device):
        raise ValueError("dtype='int8' needs an x86 CPU with AVX2 as its device. Leave out the dtype.")
    loaded = load_lm(base, saved, options)
    backbone = Backbone(loaded.lm, options.blocks)
    if not backbone.int8_layers.are_most_weights:
        warnings.warn("Few of this model's weights are in plain linear layers, so int8 cannot help it.", stacklevel=4)
    backbone.convert_to_int8()
    if loading.best_dtype(device, loaded.checkpoint_dtype) == torch.float32:
        loading.widen(loaded.lm)
    return loaded


def offer_int8(engine: Engine, saved: SavedFolder | None, dtype: Any) -> None:
    """Let the reader run in int8 if the caller has named no `dtype`. A save keeps the precision that it had."""
    if dtype not in (None, "auto"):
        return
    if saved is None:
        engine.offers_int8 = True
        return
    config = saved.config
    engine.offers_int8 = config.settings.offers_int8 or config.settings.dtype == "int8"
    # The trial holds for the saved LM, as long as it runs in the same way.
    runs_as_saved = config.state is not None and config.state.tried_with == trial_conditions(engine)
    if config.settings.offers_int8 and runs_as_saved and not identity.difference(config.base_model, engine.backbone):
        engine.passes_int8_trial = True


def _take_lent_lm(base: Location, saved: SavedFolder, options: LoadOptions) -> loading.Loaded:
    """Return the caller's LM, or a twin of it if the save has an adapter to attach, with a tokenizer of our own."""
    lm, tokenizer = lent.split(options.base_model)
    backbone = Backbone(lm, options.blocks)
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)  # it may get the save's chat template
    elif saved.has(TOKENIZER) and not identity.difference(saved.config.base_model, backbone):
        tokenizer = _load_tokenizer(saved)
    else:
        tokenizer = _tokenizer_of_lent_lm(base, options)
    origin = find_origin(backbone.base, tokenizer) if backbone.base.name_or_path else base
    if saved.has(ADAPTER_WEIGHTS):
        lm = lent.bare_twin(backbone)
    return loading.Loaded(lm, tokenizer, origin, has_base_tokenizer=False)


def _tokenizer_of_lent_lm(base: Location, options: LoadOptions) -> Any:
    problem = f"No tokenizer comes with {base.name or 'the LM'}. Pass base_model=(lm, tokenizer)."
    try:
        tokenizer = loading.load_tokenizer(base.resolve(), trust_remote_code=options.trust_remote_code)
    except (OSError, ValueError) as error:
        raise ValueError(problem) from error
    if set(sample_tokens(tokenizer)) <= set(
        tokenizer.all_special_ids
    ):  # without files, transformers makes an empty one
        raise ValueError(problem)
    return tokenizer


def find_default_encoder(base: Location, saved: SavedFolder | None) -> Location | None:
    """Return where the default encoder is, or None if the model gets none. What is cached never affects the choice.

    A save names its own. An LM in a folder gets none, since loading it would otherwise never touch the network.
    """
    if saved:
        record = saved.config.default_encoder
    elif is_hub_name(base.name):
        record = ModelRecord(name=DEFAULT_ENCODER, revision=ENCODER_REVISION)
    else:
        record = None
    return replace(base, name=record.name, revision=record.revision, subfolder=None) if record else None


def load_encoder(base: Location, saved: SavedFolder | None, options: LoadOptions) -> SentenceEncoder | None:
    """Load the encoder that the options name, or else the save's. Return None if there is none to load."""
    record = saved.config.encoder if saved else None
    if options.encoder in NO_ENCODER:
        return None
    if options.encoder and not (record and record.name == options.encoder):
        record = ModelRecord(name=os.fspath(options.encoder), revision=None)
    if record is None:
        return None
    if not is_hub_name(record.name) and not os.path.isdir(record.name):
        raise ValueError(f"The encoder {record.name!r} is not here. Say where it is with encoder=.")
    location = base.other(record.name, record.revision)
    return SentenceEncoder(location, loading.device_for(options), options.trust_remote_code)


def has_saved_models(saved: SavedFolder, engine: Engine) -> bool:
    """Return whether the LM, its prompts and the encoder are the saved ones, as far as names and sketches tell."""
    config = saved.config
    encoder_name = engine.encoder.origin.record().name if engine.encoder else None
    saved_encoder_name = config.encoder.name if config.encoder else None
    is_same_chat = config.settings.chat in (None, engine.chat)
    if encoder_name != saved_encoder_name or not is_same_chat:
        return False
    return not identity.difference(config.base_model, engine.backbone)


def load_state(saved: SavedFolder, engine: Engine) -> dict[str, Tensor]:
    """Return the features and caches that a save holds, and give the engine the save's trials if they still apply.

    If the tensors are damaged or were made by another model, warn and return none. The examples are then read again.
    """
    record = saved.config.state
    if not record or not saved.has(STATE):
        return {}
    changed = [name for name, value in engine.identity().items() if record.made_with.get(name) != value]
    if changed == ["the model"] and engine.backbone.is_int8:
        changed = ["the model, or the way that its int8 weights are held,"]
    if changed:
        _warn_of_new_fit(f"{' and '.join(changed)} changed since {saved.location} was saved")
        return {}
    try:
        tensors = saved.tensors(STATE)
    except (ValueError, FileNotFoundError) as error:
        _warn_of_new_fit(str(error))
        return {}
    if record.tried_with == trial_conditions(engine):
        engine.take_trials(**dict(record.trials))
    return tensors


def _warn_of_new_fit(reason: str) -> None:
    clause = reason[0].lower() + reason[1:].removesuffix(".")
    warnings.warn(f"Fitting again, because {clause}.", stacklevel=5)


def trial_conditions(engine: Engine) -> list[str]:
    """Return the versions and settings under which the findings of the routes' trials hold."""
    backbone = engine.backbone
    settings = backbone.device.type, backbone.config._attn_implementation, engine.settings["route"]  # noqa: SLF001
    versions = [version(package) for package in ("batchicl", "torch", "transformers")]
    return [*versions, *map(str, settings)]


def _load_tokenizer(saved: SavedFolder) -> Any:
    record = saved.json(TOKENIZER, TokenizerFile)
    special = {name: token for name, token in record.special_tokens.items() if name.endswith("_token")}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(record.rules)), **special)
