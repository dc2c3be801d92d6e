"""Which base model this is, and where it came from, so that weights trained for another are refused."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from torch import nn

from batchicl.utils.hashing import digest_of
from batchicl.utils.location import Location, ModelRecord, is_hub_name
from batchicl.utils.tensors import fingerprint
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.int8 import Int8Linear

# Rounding to bfloat16 moves a sketch by about 0.002.
SKETCH_TOLERANCE = 0.02


def signature(backbone: Backbone) -> dict[str, Any]:
    embeddings = backbone.base.get_input_embeddings()
    return {
        "architecture": f"{backbone.config.model_type}, {len(backbone.blocks)} blocks, width {backbone.hidden_size}",
        "sketches": (_sketch(embeddings), _sketch(backbone.blocks[-1])),
    }


def difference(expected: ModelRecord, backbone: Backbone) -> str | None:
    """How this model differs from the `base_model` section of a saved one, if it does."""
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
    if expected and (found := difference(expected, backbone)):
        name, architecture = expected.name, expected.architecture
        raise ValueError(f"This was saved for another base model, {name!r} ({architecture}); this one {found}.")


def lm_fingerprint(backbone: Backbone) -> str:
    """A digest of the LM's weights, dtype and configuration, but not of where they came from."""
    configs = [config.to_dict() for config in (backbone.base.config, *backbone.adapters)]
    incidental = ("name_or_path", "version", "revision", "inference_mode")
    settings = [[(key, each[key]) for key in sorted(each) if not key.endswith(incidental)] for each in configs]
    is_off = backbone.adapter_off or any(switches[0] for switches in _adapter_switches(backbone))
    return fingerprint(backbone.model, str(backbone.dtype), settings, *(["adapter off"] if is_off else []))


def quick_fingerprint(backbone: Backbone) -> str:
    """A digest of each weight's first few values. It is quick, and notices training or another adapter."""
    weights = [weight.detach().reshape(-1)[:8] for weight in backbone.model.parameters() if not weight.is_meta]
    values = torch.cat([weight.to(backbone.device, torch.float32) for weight in weights])  # one wait for the device
    return digest_of(values.tolist(), _adapter_switches(backbone))


def _adapter_switches(backbone: Backbone) -> list[tuple[Any, ...]]:
    """Each PEFT layer's settings that change its output without changing a weight."""
    if not backbone.adapters:
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = (module for module in backbone.model.modules() if isinstance(module, BaseTunerLayer))
    return [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in layers]


def _sketch(module: nn.Module) -> list[float] | None:
    """Eight sums over the module's first matrix, as a unit vector. Unlike a hash, it survives a change of dtype."""
    if any(isinstance(part, Int8Linear) for part in module.modules()):
        return None
    matrix = next((weight for weight in module.parameters() if weight.ndim == 2), None)
    if matrix is None or matrix.is_meta or not matrix.is_floating_point() or matrix.element_size() < 2:
        return None  # offloaded or quantised
    values = matrix.detach().flatten()[: 2**16].cpu().double()
    sums = (torch.arange(1, 9)[:, None] * torch.arange(len(values)).double()).cos() @ values
    return [round(value, 4) for value in nn.functional.normalize(sums, dim=0).tolist()]


def find_origin(lm: Any, tokenizer: Any) -> Location:
    """Find the cached commit that has the LM's weights. Ties go to the tokenizer's commit, and then to main."""
    named = Location(lm.name_or_path)
    if not is_hub_name(named.name):
        return named
    repo = "--".join(["models", *named.name.split("/")])
    # The tokenizer's files, where it remembers them, also show a cache other than the default.
    files = [Path(value) for key, value in tokenizer.init_kwargs.items() if key.endswith("_file") and value]
    snapshots = [place for file in files for place in file.parents if place.parts[-3:-1] == (repo, "snapshots")]
    roots = dict.fromkeys([*(place.parent for place in snapshots), Path(constants.HF_HUB_CACHE, repo, "snapshots")])
    folders = sorted({file.parent for root in roots for file in root.glob("*/**/config.json")})
    weights = {name.replace(".base_layer", ""): weight for name, weight in lm.named_parameters()}
    main = named.pinned().revision
    best = []
    for folder in folders:
        commit, *inner = folder.relative_to(next(root for root in roots if root in folder.parents)).parts
        merits = _share_equal(folder, weights, lm.base_model_prefix), any(commit == place.name for place in snapshots)
        best.append((*merits, commit == main, -len(inner), commit, "/".join(inner)))
    return Location(named.name, max(best)[-2], max(best)[-1] or None) if best else named


def _share_equal(folder: Path, weights: dict[str, torch.Tensor], prefix: str) -> float:
    """The share of the matrices in both the folder and the LM that are equal, judged by their first rows."""
    equal = []
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    ours = weights.get(name, weights.get(f"{prefix}.{name}"))
                    if ours is not None and ours.ndim == 2 and not ours.is_meta:
                        equal.append(torch.equal(file.get_slice(name)[:4].to(ours.dtype), ours[:4].cpu()))
        except (SafetensorError, OSError):
            return 0.0
    return sum(equal) / max(1, len(equal))
