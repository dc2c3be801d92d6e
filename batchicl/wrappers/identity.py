"""Which base model this is, so that weights trained for another are refused."""

import hashlib
import json
import zlib
from typing import Any

import torch
from torch import nn

from batchicl.wrappers.backbone import Backbone

# Rounding to bfloat16 moves a sketch by about 0.002.
SKETCH_TOLERANCE = 0.02


def signature(backbone: Backbone) -> dict[str, Any]:
    embeddings = backbone.base.get_input_embeddings()
    return {
        "architecture": f"{backbone.config.model_type}, {len(backbone.blocks)} blocks, width {backbone.hidden_size}",
        "sketches": [_sketch(embeddings), _sketch(backbone.blocks[-1])],
    }


def difference(expected: dict[str, Any], backbone: Backbone) -> str | None:
    """How this model differs from the `base_model` section of a saved one, if it does."""
    if "architecture" not in expected:
        return None
    actual = signature(backbone)
    if actual["architecture"] != expected["architecture"]:
        return f"is {actual['architecture']}"
    for ours, theirs in zip(actual["sketches"], expected["sketches"], strict=True):
        if ours and theirs and torch.dist(torch.tensor(ours), torch.tensor(theirs)) > SKETCH_TOLERANCE:
            return "has the same shape but other weights"
    return None


def check_same(expected: dict[str, Any], backbone: Backbone) -> None:
    if found := difference(expected, backbone):
        name, architecture = expected["name"], expected["architecture"]
        raise ValueError(f"This was saved for another base model, {name!r} ({architecture}); this one {found}.")


def fingerprint(module: nn.Module, *settings: Any) -> str:
    """A hash of every weight and of JSON data, so that a retrained model under an old name is noticed."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=_as_data).encode())
    for value in module.state_dict().values():
        for weight in value if isinstance(value, tuple) else [value]:  # a quantised layer has a tuple
            if isinstance(weight, torch.Tensor) and not weight.is_meta:
                plain = weight.dequantize() if weight.is_quantized else weight
                content = plain.cpu().contiguous().flatten().view(torch.uint8).numpy()
                digest.update(zlib.crc32(content.data).to_bytes(4))  # several times quicker than hashing it
    return digest.hexdigest()[:16]


def lm_fingerprint(backbone: Backbone) -> str:
    """Of its weights, dtype and configuration, but not of where they came from."""
    configs = [config.to_dict() for config in (backbone.base.config, *backbone.adapters)]
    incidental = ("name_or_path", "version", "revision", "inference_mode")
    settings = [{key: value for key, value in each.items() if not key.endswith(incidental)} for each in configs]
    return fingerprint(backbone.model, str(backbone.dtype), settings)


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _sketch(module: nn.Module) -> list[float] | None:
    """Eight sums over the module's first matrix, as a unit vector. Unlike a hash, it survives a change of dtype."""
    matrix = next((weight for weight in module.parameters() if weight.ndim == 2), None)
    if matrix is None or matrix.is_meta or not matrix.is_floating_point() or matrix.element_size() < 2:
        return None  # offloaded or quantised
    values = matrix.detach().flatten()[: 2**16].cpu().double()
    sums = (torch.arange(1, 9)[:, None] * torch.arange(len(values)).double()).cos() @ values
    return [round(value, 4) for value in nn.functional.normalize(sums, dim=0).tolist()]
