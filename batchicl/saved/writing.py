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
"""A function that puts a model's files in an empty folder, and returns the fields of its config."""

# These files hold users' texts, or something that derives from them.
_PERSONAL_FILES = (EXAMPLES, TRAINED_ROWS, STUDENT)


def save(folder: str | os.PathLike[str], write: Writer, protected: Collection[str] = ()) -> None:
    """Save a model to a folder, in place of any earlier save. A card that the user has taken over stays.

    An earlier save that has one of the `protected` files is not replaced, and that is an error.
    """
    folder = Path(folder)
    with replacing(folder) as new:
        fields = write(new)
        card = folder / CARD
        _add_config_and_card(new, fields, "path/to/this/folder", with_card=not card.exists() or _is_ours(card))
        _check_may_replace(new, listed_in(folder / CONFIG), folder, protected)


def open_repo(repo_id: str, private: bool | None, token: str | bool | None, is_personal: bool) -> Any:
    """Return a Hub repo's `ModelInfo`, after making the repo if need be. A new one is private unless `private=False`.

    A public repo is refused if a private one was asked for, or by default if the upload `is_personal`, which means that
    it derives from users' texts.
    """
    from huggingface_hub import HfApi  # which is slow to import

    api = HfApi(token=token)
    created = api.create_repo(repo_id, private=private is not False, exist_ok=True)
    repo = api.model_info(created.repo_id)
    must_be_private = is_personal if private is None else private
    if must_be_private and not repo.private:  # `create_repo` leaves an existing repo as it is
        raise ValueError(
            f"{repo.id} exists and is public, so nothing was uploaded. Make it private, choose another name, or to "
            "publish this, pass private=False (--public)."
        )
    return repo


def push(
    repo_id: str,
    write: Writer,
    private: bool | None,
    token: str | bool | None,
    commit_message: str,
    protected: Collection[str] = (),
) -> str:
    """Upload a model in one commit, which also removes what is left of an earlier push. Return the commit's URL.

    `protected` is as in `save`.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi(token=token)
    with TemporaryDirectory() as scratch, TemporaryDirectory() as downloads, writing(Path(scratch)):
        new = Path(scratch)
        fields = write(new)  # what cannot be saved is refused before a repo is made
        _warn_of_local_models(fields)
        is_personal = any((new / name).exists() for name in _PERSONAL_FILES)
        repo = open_repo(repo_id, private, token, is_personal)
        repo_id = repo.id
        in_repo = {file.rfilename for file in repo.siblings or ()}

        def fetch(name: str) -> Path:
            return Path(api.hf_hub_download(repo_id, name, revision=repo.sha, cache_dir=downloads))

        earlier = in_repo & listed_in(fetch(CONFIG) if CONFIG in in_repo else None)
        _add_config_and_card(new, fields, repo_id, with_card=CARD not in in_repo or _is_ours(fetch(CARD)))
        _check_may_replace(new, earlier, repo_id, protected)
        check_no_other_adapter(new, in_repo - earlier, fetch, repo_id)

        stale = sorted(name for name in earlier if not (new / name).exists())
        if EXAMPLES in stale:
            warnings.warn(f"Examples from an earlier push stay in the history of {repo_id}.", stacklevel=4)
        added = [CommitOperationAdd(path.name, path) for path in sorted(new.iterdir())]
        deleted = [CommitOperationDelete(name) for name in stale]
        return api.create_commit(repo_id, [*added, *deleted], commit_message=commit_message).commit_url


def check_room_for_student(earlier: Collection[str], place: object) -> None:
    """Refuse to put a student in place of a model with an LM. `earlier` are the files of the save that is there."""
    if earlier and STUDENT not in earlier:
        raise FileExistsError(f"{place} holds a model with an LM, which a student would replace. Choose another place.")


def as_json(record: BaseModel) -> str:
    """Return a record as the text of a JSON file, with NumPy's scalars as plain values."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise WrongTypeError(f"Cannot save {value!r}: options and labels must be JSON data.")

    return json.dumps(record.model_dump(by_alias=True), indent=1, ensure_ascii=False, default=plain) + "\n"


def _warn_of_local_models(fields: dict[str, Any]) -> None:
    """Warn if an upload needs a base model or an encoder that others cannot download. A student needs neither."""
    if "student" in fields:
        return
    for option in ("base_model", "encoder"):
        model = fields.get(option)
        if model and not is_hub_name(model.name):
            what = f"The {option.replace('_', ' ')} {model.name!r}"
            warnings.warn(f"{what} is not on the Hub, so others must pass {option}=.", stacklevel=4)


def _check_may_replace(new: Path, earlier: Collection[str], place: object, protected: Collection[str]) -> None:
    if lost := sorted(set(protected).intersection(earlier)):
        raise FileExistsError(f"{place} holds a whole model, whose {lost[0]} would be lost. Choose another place.")
    if (new / STUDENT).exists():
        check_room_for_student(earlier, place)


def _add_config_and_card(folder: Path, fields: dict[str, Any], name: str, with_card: bool) -> None:
    """Write the config, which lists the folder's files with their checksums, and the card of the model `name`."""
    defaults = {"settings": Settings(), "tokenizer": None, "encoder": None, "aggregator": None, "task": None}
    fields = defaults | fields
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
        as_loaded = Config(**json.loads(text))  # it has plain values where the config may have NumPy's
        (folder / CARD).write_text(model_card(as_loaded, name), encoding="utf-8")


def _is_ours(card: Path) -> bool:
    """Tell whether a card still has the line that lets batchicl overwrite it."""
    return MARK.encode() in card.read_bytes()
