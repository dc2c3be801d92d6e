"""PEFT adapters, in PEFT's own format."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from batchicl.format.folder import ADAPTER_WEIGHTS
from batchicl.format.location import Location
from batchicl.format.schema import ModelRecord
from batchicl.utils.tensors import tensor_bytes


def attach(lm: Any, location: Location, trainable: bool = False) -> Any:
    """Return the LM with the adapter of a folder or Hub repo. Unmatched weights raise, where PEFT would only warn."""
    from peft import PeftConfig, get_peft_model

    name, hub_options = location.for_loaders()
    config = PeftConfig.from_pretrained(name, **hub_options)
    config.inference_mode, config.base_model_name_or_path = not trainable, lm.name_or_path
    with torch.random.fork_rng(devices=[]):
        model = get_peft_model(lm, config)
    try:
        result = model.load_adapter(name, "default", trainable, torch_device="cpu", **hub_options)
    except SafetensorError as error:
        raise ValueError(f"The adapter in {name} is truncated or damaged: {error}") from error
    except RuntimeError as error:
        raise ValueError(f"The adapter in {name} does not fit this base model: {str(error)[:300]}") from error
    if unplaced := [] if config.is_prompt_learning else result.unexpected_keys:
        raise ValueError(f"{len(unplaced)} LoRA keys in {name} match nothing in the base model, such as {unplaced[0]}.")
    if missing := [] if config.is_prompt_learning else result.missing_keys:
        raise ValueError(f"The adapter in {name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model.eval()


def write(lm: Any, base_model: ModelRecord, folder: Path) -> None:
    from peft import PeftModel, get_peft_model_state_dict

    wrapped = isinstance(lm, PeftModel)  # or else transformers loaded the adapter into the LM itself
    active = lm.active_adapters if wrapped else lm.active_adapters()
    if len(active) != 1:
        raise ValueError(f"One adapter can be saved, but {active} are active. Merge them, or activate one.")
    weights = get_peft_model_state_dict(lm, adapter_name=active[0], save_embedding_layers=False)
    prefix = "" if wrapped else "base_model.model."
    (folder / ADAPTER_WEIGHTS).write_bytes(tensor_bytes({prefix + key: value for key, value in weights.items()}))
    config = copy.deepcopy(lm.peft_config[active[0]])
    config.base_model_name_or_path, config.revision = base_model.name, base_model.revision
    config.inference_mode = True
    config.save_pretrained(folder)
