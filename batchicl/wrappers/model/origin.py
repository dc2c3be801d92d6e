"""The search of the Hub's local cache for the commit that an LM was loaded from, which the LM does not remember."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from batchicl.utils.location import Location, is_hub_name

# Matrices are compared by this many of their first rows, so that little is read from disk. It is a rough choice.
COMPARED_ROWS = 4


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

    weights = {name.replace(".base_layer", ""): weight for name, weight in lm.named_parameters()}
    main_commit = named.pinned().revision
    candidates = []
    for folder in folders:
        root = next(root for root in roots if root in folder.parents)
        commit, *inner_folders = folder.relative_to(root).parts
        candidate = _Candidate(
            share_equal=_share_equal(folder, weights, lm.base_model_prefix),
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


def _share_equal(folder: Path, weights: dict[str, torch.Tensor], prefix: str) -> float:
    """Return the share of the matrices in both the folder and the LM that are equal, judged by their first rows."""
    equal = []
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    ours = weights.get(name, weights.get(f"{prefix}.{name}"))
                    if ours is not None and ours.ndim == 2 and not ours.is_meta:
                        theirs = file.get_slice(name)[:COMPARED_ROWS].to(ours.dtype)
                        equal.append(torch.equal(theirs, ours[:COMPARED_ROWS].cpu()))
        except (SafetensorError, OSError):
            return 0.0
    return sum(equal) / max(1, len(equal))
