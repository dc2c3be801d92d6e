"""Writing a model or a student to a folder or to the Hub."""

import json
import os
import warnings
from collections.abc import Callable, Collection
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic import BaseModel

from batchicl.saved.card import CARD, MARK, model_card
from batchicl.saved.folder import EXAMPLES, STUDENT, TRAINED_ROWS, checksum
from batchicl.saved.migrate import FORMAT
from batchicl.saved.replacing import check_no_other_adapter, listed_in, replacing
from batchicl.saved.schema import Config, Settings
from batchicl.task.inputs import WrongTypeError
from batchicl.utils.files import writing
from batchicl.utils.location import CONFIG, is_hub_name

Writer = Callable[[Path], dict[str, Any]]
"""Puts files in an empty folder, and returns the config's fields."""


def save(folder: str | os.PathLike[str], write: Writer) -> None:
    folder = Path(folder)
    with replacing(folder) as new:
        _finish(
            new, write(new), "path/to/this/folder", with_card=not (folder / CARD).exists() or _is_ours(folder / CARD)
        )
        _check_same_sort(new, listed_in(folder / CONFIG), folder)


def open_repo(repo_id: str, private: bool | None, token: str | bool | None, is_personal: bool) -> Any:
    """Its `ModelInfo`, after making it if need be. `is_personal` is for an upload that derives from users' texts."""
    from huggingface_hub import HfApi  # which is slow to import

    api = HfApi(token=token)
    repo = api.model_info(api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id)
    if not repo.private and (private or (private is None and is_personal)):  # the flag counts only for a new repo
        raise ValueError(
            f"{repo.id} exists and is public, so nothing was uploaded. Make it private, choose another name, or to "
            "publish this, pass private=False (--public)."
        )
    return repo


def push(repo_id: str, write: Writer, private: bool | None, token: str | bool | None, commit_message: str) -> str:
    """In one commit, which also removes what is left of an earlier push. Returns the commit's URL."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi(token=token)
    with TemporaryDirectory() as scratch, TemporaryDirectory() as downloads, writing(Path(scratch)):
        new = Path(scratch)
        fields = write(new)  # what cannot be saved is refused before a repo is made
        for option in ("base_model", "encoder"):
            if (named := fields.get(option)) and not is_hub_name(named.name) and "student" not in fields:
                what = f"The {option.replace('_', ' ')} {named.name!r}"
                warnings.warn(f"{what} is not on the Hub, so others must pass {option}=.", stacklevel=3)
        repo = open_repo(
            repo_id, private, token, any((new / name).exists() for name in (EXAMPLES, TRAINED_ROWS, STUDENT))
        )
        repo_id = repo.id
        there = {file.rfilename for file in repo.siblings or ()}

        def fetch(name: str) -> Path:
            return Path(api.hf_hub_download(repo_id, name, revision=repo.sha, cache_dir=downloads))

        ours = there & listed_in(fetch(CONFIG) if CONFIG in there else None)
        _finish(new, fields, repo_id, with_card=CARD not in there or _is_ours(fetch(CARD)))
        _check_same_sort(new, ours, repo_id)
        check_no_other_adapter(new, there - ours, fetch, repo_id)
        stale = sorted(name for name in ours if not (new / name).exists())
        if EXAMPLES in stale:
            warnings.warn(f"Examples from an earlier push stay in the history of {repo_id}.", stacklevel=4)
        added = [CommitOperationAdd(path.name, path) for path in sorted(new.iterdir())]
        deleted = [CommitOperationDelete(name) for name in stale]
        return api.create_commit(repo_id, [*added, *deleted], commit_message=commit_message).commit_url


def check_room_for_student(earlier: Collection[str], place: object) -> None:
    """`earlier` are the files of the save that is there."""
    if earlier and STUDENT not in earlier:
        raise FileExistsError(f"{place} holds a model with an LM, which a student would replace. Choose another place.")


def _check_same_sort(new: Path, earlier: Collection[str], place: object) -> None:
    if (new / STUDENT).exists():
        check_room_for_student(earlier, place)


def _finish(folder: Path, fields: dict[str, Any], name: str, with_card: bool) -> None:
    """Adds the config and the card."""
    fields = {"settings": Settings(), **dict.fromkeys(["tokenizer", "encoder", "aggregator", "task"]), **fields}
    config = Config(
        **fields,
        format=FORMAT,
        written_by=f"batchicl {version('batchicl')}",
        files=sorted(os.listdir(folder)),
        checksums={path.name: checksum(path.name, path.read_bytes()) for path in sorted(folder.iterdir())},
    )
    text = as_json(config)
    (folder / CONFIG).write_text(text, encoding="utf-8")
    if with_card:
        (folder / CARD).write_text(model_card(Config(**json.loads(text)), name), encoding="utf-8")


def _is_ours(card: Path) -> bool:
    return MARK.encode() in card.read_bytes()


def as_json(record: BaseModel) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise WrongTypeError(f"Cannot save {value!r}: options and labels must be JSON data.")

    return json.dumps(record.model_dump(by_alias=True), indent=1, ensure_ascii=False, default=plain) + "\n"
