"""The LoRA adapter that a module trains: its options, and its place in the LM."""

import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from batchicl.wrappers.model import hub_code
from batchicl.wrappers.model.backbone import Backbone


def lora_config(keywords: dict[str, Any]) -> LoraConfig:
    """Build PEFT's config, and refuse the options that would not work here."""
    config = LoraConfig(task_type="CAUSAL_LM", **keywords)
    if config.lora_dropout:
        raise ValueError("The LM always runs without dropout, so lora_dropout would do nothing. Leave it out.")
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} changes the base model or needs data, so its "
            "adapter could not be saved by itself. Leave it out."
        )
    return config


def with_trainable_adapter(backbone: Backbone, config: LoraConfig) -> Any:
    """Return the LM with an adapter to train, which is the one that it has, or else a new one in its blocks."""
    lm = backbone.model
    if backbone.adapters:
        for layer in lm.modules():
            if isinstance(layer, BaseTunerLayer):
                layer.set_requires_grad(layer.active_adapters)
    else:
        with hub_code.refusing_downloads():  # PEFT imports bitsandbytes, which may fetch a kernel.
            lm = get_peft_model(lm, _only_in_blocks(config, backbone))

    trained = {name: weight for name, weight in lm.named_parameters() if weight.requires_grad}
    if not trained:
        raise ValueError("This model's adapter is of a kind that cannot be trained here. Leave out lora.")
    for name, weight in trained.items():  # A step changes them in place, and the caller's LM may have the same memory.
        dtype = torch.float32 if "lora_" in name else weight.dtype  # A layer's own bias must match its matrix.
        weight.data = weight.data.to(dtype, copy=True)
    return lm.eval()


def _only_in_blocks(config: LoraConfig, backbone: Backbone) -> LoraConfig:
    """Return the config with all but the blocks excluded. Text never reaches a vision tower, so it would not learn."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in _parts_outside(backbone.base, set(backbone.blocks))]
    if isinstance(config.exclude_modules, str):
        patterns.append(config.exclude_modules)
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in sorted(config.exclude_modules or ())]
    config = copy.copy(config)
    config.exclude_modules = "|".join(patterns)
    return config


def _parts_outside(module: nn.Module, blocks: Collection[nn.Module], prefix: str = "") -> Iterator[str]:
    """Yield the names of the largest parts of a module that hold none of the blocks."""
    for name, part in module.named_children():
        if not any(inner in blocks for inner in part.modules()):
            yield prefix + name
        elif part not in blocks:
            yield from _parts_outside(part, blocks, f"{prefix}{name}.")
