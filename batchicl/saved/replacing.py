"""Replacing an earlier save, all or not at all, and none of the files beside it."""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from batchicl.saved.folder import OPTIONAL_FILES, OWN_FILES, PREVIOUS
from batchicl.utils.files import hold_lock, put_in_place, writing
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from batchicl.utils.records import read_json

# A save is written into a temporary subfolder whose name starts with this.
SCRATCH = ".batchicl_partial"
LOCK = ".batchicl_lock"
# This file lists what a save is putting in place, so that the next save can clear up after one that was killed.
PENDING = ".batchicl_pending"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. Its files then take the place of any earlier save, and other files stay.

    It waits for any other save to this folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), hold_lock(folder / LOCK), TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
        for abandoned in folder.glob(f"{SCRATCH}*"):  # what a killed save has left may hold examples
            if not abandoned.samefile(scratch):
                shutil.rmtree(abandoned)
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        _swap_in(new, folder, Path(scratch))


def _swap_in(new: Path, folder: Path, scratch: Path) -> None:
    """Move the new files into the folder. Until all are there, the earlier save's copy in `PREVIOUS` loads."""
    previous = folder / PREVIOUS
    backup = scratch / "backup"
    earlier = listed_in(folder / CONFIG) | listed_in(previous / CONFIG) | listed_in(folder / PENDING)
    check_no_other_adapter(new, set(os.listdir(folder)) - earlier, folder.joinpath, str(folder))
    if (folder / CONFIG).exists() and not previous.exists():
        _back_up(folder, [CONFIG, *earlier], backup)
        backup.rename(previous)

    # The config goes last, so that a first save never looks whole before it is.
    written = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    (scratch / PENDING).write_text(json.dumps({"files": [*earlier, *written]}))
    put_in_place(scratch / PENDING, folder / PENDING)
    for name in written:
        put_in_place(new / name, folder / name)
    for name in earlier - set(written):
        (folder / name).unlink(missing_ok=True)

    if previous.exists():
        previous.rename(backup)  # this one step makes the new save the one that loads
    (folder / PENDING).unlink()


def listed_in(config: Path | None) -> set[str]:
    """Return the files of the save that has this config. No other files may be removed."""
    if config is None or not config.exists():
        return set()
    try:
        return set(OPTIONAL_FILES).intersection(read_json(config)["files"])
    except (ValueError, KeyError, TypeError):
        return set(OWN_FILES)  # the config is damaged, but there was a save, and nothing else writes these


def check_no_other_adapter(new: Path, others: Collection[str], fetch: Callable[[str], Path], place: str) -> None:
    """Refuse to overwrite an adapter that batchicl did not write, unless it is the very adapter that is being saved.

    `others` are the files in that place that no save lists, and `fetch` returns the local path of such a file.
    """
    saves_adapter = (new / ADAPTER_WEIGHTS).exists()
    has_other_adapter = ADAPTER_CONFIG in others or ADAPTER_WEIGHTS in others
    if not saves_adapter or not has_other_adapter:
        return
    if ADAPTER_WEIGHTS not in others or not filecmp.cmp(new / ADAPTER_WEIGHTS, fetch(ADAPTER_WEIGHTS), shallow=False):
        raise FileExistsError(
            f"{place} holds an adapter that batchicl did not write, and this save would overwrite it. "
            "Choose another place, or remove that adapter."
        )


def _back_up(folder: Path, names: list[str], backup: Path) -> None:
    """Copy those of these files that exist into the new folder `backup`, with their permissions."""
    backup.mkdir()
    copy = backup.with_name("copy")
    for name in names:
        if (folder / name).exists():
            shutil.copyfile(folder / name, copy)
            put_in_place(copy, backup / name)
            shutil.copymode(folder / name, backup / name)
