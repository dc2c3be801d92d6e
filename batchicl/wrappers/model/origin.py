"""Comparing an LM with checkpoints on disk, to find the commit that it came from, and whether it has changed since."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from batchicl.utils.location import Location, is_hub_name
from batchicl.wrappers.model.backbone import Backbone

# Matrices are compared by this many of their first rows, so that little is read from disk. It is a rough choice.
COMPARED_ROWS = 4
_PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class _Candidate(NamedTuple):
    """A candidate is a cached folder that may hold the LM. The greatest wins, so the fields are in order of weight."""

    share_equal: float
    has_tokenizer: bool
    is_main: bool
    shallowness: int
    commit: str
    subfolder: str


def find_origin(lm: Any, tokenizer: Any) -> Location:
    """Find the cached commit that has the LM's weights. Ties go to the tokenizer's commit, and then to main."""
    named = Location(lm.name_or_path)
    if not is_hub_name(named.name):
        return named
    repo = "--".join(["models", *named.name.split("/")])
    tokenizer_snapshots = _snapshots_of(tokenizer, repo)
    # The tokenizer's snapshots also show a cache other than the default.
    default_root = Path(constants.HF_HUB_CACHE, repo, "snapshots")
    roots = dict.fromkeys([*(snapshot.parent for snapshot in tokenizer_snapshots), default_root])
    folders = sorted({file.parent for root in roots for file in root.glob("*/**/config.json")})

    main_commit = named.pinned().revision
    candidates = []
    for folder in folders:
        root = next(root for root in roots if root in folder.parents)
        commit, *inner_folders = folder.relative_to(root).parts
        candidate = _Candidate(
            share_equal=_share_equal(folder, lm),
            has_tokenizer=any(commit == snapshot.name for snapshot in tokenizer_snapshots),
            is_main=commit == main_commit,
            shallowness=-len(inner_folders),
            commit=commit,
            subfolder="/".join(inner_folders),
        )
        candidates.append(candidate)
    if not candidates:
        return named
    best = max(candidates)
    return Location(named.name, best.commit, best.subfolder or None)


def _snapshots_of(tokenizer: Any, repo: str) -> list[Path]:
    """Return the repo's snapshot folders that hold the tokenizer's files, where the tokenizer remembers its files."""
    files = [Path(value) for key, value in tokenizer.init_kwargs.items() if key.endswith("_file") and value]
    return [folder for file in files for folder in file.parents if folder.parts[-3:-1] == (repo, "snapshots")]


def differs_from_checkpoint(backbone: Backbone, origin: Location) -> bool:
    """Tell whether the LM's blocks are known to differ from those of its checkpoint, as after fine-tuning it."""
    folder = replace(origin, local_files_only=True).folder
    if folder is None:
        return False
    in_blocks = {weight for block in backbone.blocks for weight in block.parameters()}
    return not all(_compare_matrices(folder, backbone.base, in_blocks))


def _share_equal(folder: Path, lm: Any) -> float:
    """Return the share of the matrices in both the folder and the LM that are equal."""
    equal = _compare_matrices(folder, lm, set(lm.parameters()))
    return sum(equal) / max(1, len(equal))


def _compare_matrices(folder: Path, lm: Any, wanted: Container[torch.Tensor]) -> list[bool]:
    """Say for each wanted, unquantised matrix that the folder has too, whether its first rows are equal."""
    weights = {name.replace(".base_layer", ""): weight for name, weight in lm.named_parameters() if weight in wanted}
    equal = []
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    ours = weights.get(name, weights.get(f"{lm.base_model_prefix}.{name}"))
                    if type(ours) is not torch.nn.Parameter or ours.ndim != 2 or ours.is_meta:
                        continue
                    theirs = file.get_slice(name)[:COMPARED_ROWS]
                    if {ours.dtype, theirs.dtype} <= _PLAIN_DTYPES:
                        equal.append(_is_equal_but_for_rounding(ours.detach()[:COMPARED_ROWS].cpu(), theirs))
        except (SafetensorError, OSError):
            return []
    return equal


def _is_equal_but_for_rounding(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Tell whether `ours` is `theirs`, also if it was once held in another dtype."""
    return any(torch.equal(theirs.to(dtype).to(ours.dtype), ours) for dtype in _PLAIN_DTYPES)
