"""Digests and sketches that tell base models apart, so that weights trained for another model are refused."""

from typing import Any

import torch
from torch import nn

from batchicl.utils.hashing import digest_of
from batchicl.utils.location import ModelRecord
from batchicl.utils.tensors import fingerprint
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.int8 import Int8Linear

# Sketches that are further apart than this come from other weights. Rounding to bfloat16 moves a sketch by about
# 0.002, a tenth of this.
SKETCH_TOLERANCE = 0.02
# A sketch has this many sums, over this many of a matrix's first values, and keeps this many decimals. They are rough
# choices that keep it short and quick. Saves hold sketches, so these sizes must not change.
SKETCH_SUMS = 8
SKETCH_VALUES = 2**16
SKETCH_DECIMALS = 4
# The quick fingerprint reads this many values of each weight. It is a rough choice, since training changes nearly all.
QUICK_VALUES = 8


def signature(backbone: Backbone) -> dict[str, Any]:
    """Return the model's shape and the sketches of its weights, as a save records them."""
    embeddings = backbone.base.get_input_embeddings()
    return {
        "architecture": f"{backbone.config.model_type}, {len(backbone.blocks)} blocks, width {backbone.hidden_size}",
        "sketches": (_sketch(embeddings), _sketch(backbone.blocks[-1])),
    }


def difference(expected: ModelRecord, backbone: Backbone) -> str | None:
    """Say how this model differs from the base model that a save records, or return None if it does not."""
    if expected.architecture is None:
        return None
    actual = signature(backbone)
    if actual["architecture"] != expected.architecture:
        return f"is {actual['architecture']}"
    for ours, theirs in zip(actual["sketches"], expected.sketches or (), strict=True):
        if ours and theirs and torch.dist(torch.tensor(ours), torch.tensor(theirs)) > SKETCH_TOLERANCE:
            return "has the same shape but other weights"
    return None


def check_same(expected: ModelRecord | None, backbone: Backbone) -> None:
    """Raise if this model is not the base model that a save records."""
    if expected is None:
        return
    if found := difference(expected, backbone):
        name, architecture = expected.name, expected.architecture
        raise ValueError(f"This was saved for another base model, {name!r} ({architecture}); this one {found}.")


def lm_fingerprint(backbone: Backbone) -> str:
    """Return a digest of the LM's weights, dtype and configuration, but not of where they came from."""
    configs = [config.to_dict() for config in (backbone.base.config, *backbone.adapters)]
    incidental = ("name_or_path", "version", "revision", "inference_mode")
    settings = [[(key, each[key]) for key in sorted(each) if not key.endswith(incidental)] for each in configs]
    is_off = backbone.adapter_off or any(is_disabled for is_disabled, *_ in _adapter_switches(backbone))
    remarks = ["adapter off"] if is_off else []
    return fingerprint(backbone.model, str(backbone.dtype), settings, *remarks)


def quick_fingerprint(backbone: Backbone) -> str:
    """Return a digest of each weight's first few values, which is enough to notice training or another adapter."""
    weights = [weight for weight in backbone.model.parameters() if not weight.is_meta]
    starts = [weight.detach().reshape(-1)[:QUICK_VALUES] for weight in weights]
    # The values are joined on the device, so that the host waits for it only once.
    values = torch.cat([start.to(backbone.device, torch.float32) for start in starts])
    return digest_of(values.tolist(), _adapter_switches(backbone))


def _adapter_switches(backbone: Backbone) -> list[tuple[Any, ...]]:
    """Return each PEFT layer's settings that change its output without changing a weight."""
    if not backbone.adapters:
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = (module for module in backbone.model.modules() if isinstance(module, BaseTunerLayer))
    return [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in layers]


def _sketch(module: nn.Module) -> list[float] | None:
    """Return a few sums over the module's first matrix, as a unit vector. Unlike a hash, they survive a new dtype."""
    if any(isinstance(part, Int8Linear) for part in module.modules()):
        return None
    matrix = next((weight for weight in module.parameters() if weight.ndim == 2), None)
    if matrix is None or matrix.is_meta or not matrix.is_floating_point() or matrix.element_size() < 2:
        return None  # offloaded or quantised
    if hasattr(matrix, "quant_state"):
        return None  # 4-bit codes can be stored as if they were floats
    values = matrix.detach().flatten()[:SKETCH_VALUES].cpu().double()
    frequencies = torch.arange(1, SKETCH_SUMS + 1)[:, None]
    waves = (frequencies * torch.arange(len(values)).double()).cos()
    unit_sums = nn.functional.normalize(waves @ values, dim=0)
    return [round(value, SKETCH_DECIMALS) for value in unit_sums.tolist()]
