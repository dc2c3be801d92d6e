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

SCRATCH, LOCK = ".batchicl_partial", ".batchicl_lock"
# Lists what a save is putting in place, so that the next can clear up after one that was killed.
PENDING = ".batchicl_pending"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then take the place of any earlier save, and other files stay.

    It waits for any other save to this folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), hold_lock(folder / LOCK), TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
        for abandoned in folder.glob(f"{SCRATCH}*"):  # it may hold examples
            if not abandoned.samefile(scratch):
                shutil.rmtree(abandoned)
        new = Path(scratch, "new")
        backup = Path(scratch, "backup")
        previous = folder / PREVIOUS
        new.mkdir()
        yield new
        ours = listed_in(folder / CONFIG) | listed_in(previous / CONFIG) | listed_in(folder / PENDING)
        check_no_other_adapter(new, set(os.listdir(folder)) - ours, folder.joinpath, str(folder))
        if (folder / CONFIG).exists() and not previous.exists():
            _back_up(folder, [CONFIG, *ours], backup).rename(previous)
        written = sorted(os.listdir(new), key=CONFIG.__eq__)  # the config last, so a first save never looks whole early
        Path(scratch, PENDING).write_text(json.dumps({"files": [*ours, *written]}))
        put_in_place(Path(scratch, PENDING), folder / PENDING)
        for name in written:
            put_in_place(new / name, folder / name)
        for name in ours - set(written):
            (folder / name).unlink(missing_ok=True)
        if previous.exists():
            previous.rename(backup)
        (folder / PENDING).unlink()


def listed_in(config: Path | None) -> set[str]:
    """The files of the save that has this config. No others may be removed."""
    if config is None or not config.exists():
        return set()
    try:
        return set(OPTIONAL_FILES).intersection(read_json(config)["files"])
    except (ValueError, KeyError, TypeError):
        return set(OWN_FILES)  # there was a save, and nothing else writes these


def check_no_other_adapter(new: Path, others: Collection[str], fetch: Callable[[str], Path], place: str) -> None:
    """`others` are the files in that place that no save lists. The adapter that is being saved may be among them."""
    if not (new / ADAPTER_WEIGHTS).exists() or not {ADAPTER_CONFIG, ADAPTER_WEIGHTS}.intersection(others):
        return
    if ADAPTER_WEIGHTS not in others or not filecmp.cmp(new / ADAPTER_WEIGHTS, fetch(ADAPTER_WEIGHTS), shallow=False):
        raise FileExistsError(
            f"{place} holds an adapter that batchicl did not write, and this save would overwrite it. "
            "Choose another place, or remove that adapter."
        )


def _back_up(folder: Path, names: list[str], backup: Path) -> Path:
    backup.mkdir()
    for name in names:
        if (folder / name).exists():
            put_in_place(Path(shutil.copyfile(folder / name, backup.with_name("copy"))), backup / name)
            shutil.copymode(folder / name, backup / name)
    return backup
