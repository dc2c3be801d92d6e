"""Where an LM that the caller loaded came from. transformers keeps its name, but not its commit."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from batchicl.format.location import Location, is_hub_name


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
    main, best = named.pinned().revision, []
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
