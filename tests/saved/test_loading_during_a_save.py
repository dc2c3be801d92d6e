"""A model loads as the old one or the new one, wherever another process's save falls between the steps of loading."""

import os
import pickle
import threading
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tiny import LABELS, TEXTS, coded, with_lora, wrap

from batchicl import AutoBatchICL, Student
from batchicl import lm_model as auto
from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.main import main
from batchicl.saved import writing
from batchicl.saved.folder import EXAMPLES, STATE, SavedFolder
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Location

pytestmark = pytest.mark.filterwarnings("error:Fitting again")
OLD_STUDENT = Path(__file__).parents[1] / "format_4/student"
VERSIONS = {"old": {EXAMPLES: b"old", STATE: b"old"}, "new": {EXAMPLES: b"new", ADAPTER_CONFIG: b"new"}}


def save_version(folder, version):
    def write(new):
        for name, content in VERSIONS[version].items():
            (new / name).write_bytes(content)
        return {"base_model": {"name": version, "revision": None}}

    writing.save(folder, write)


class SteppedSave(threading.Thread):
    """A save that waits before each of its renames until it is told to go on."""

    def __init__(self, folder):
        super().__init__(daemon=True)
        self.folder = folder
        self.may_go = threading.Semaphore(0)
        self.has_stopped = threading.Semaphore(0)
        self.is_done = False

    def run(self):
        try:
            self.may_go.acquire()
            save_version(self.folder, "new")
        finally:
            self.is_done = True
            self.has_stopped.release()

    def pause(self):
        self.has_stopped.release()
        self.may_go.acquire()

    def advance(self, steps):
        for _ in range(steps):
            if not self.is_done:
                self.may_go.release()
                self.has_stopped.acquire()


@pytest.mark.parametrize("leap", [1, 100], ids=["by one step", "to its end"])
@pytest.mark.parametrize("opened", [0, 1, 3, 4])
def test_the_files_of_one_save_are_found_wherever_another_moves_on(tmp_path, monkeypatch, opened, leap):
    """The save has made some steps when loading starts, and goes on once loading has `opened` some files."""
    real_open = Path.open
    found = set()

    def pausing(rename):
        def call(*arguments):
            thread = threading.current_thread()
            if isinstance(thread, SteppedSave):
                thread.pause()
            return rename(*arguments)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, pausing(getattr(os, name)))
    for head_start in range(14):
        folder = tmp_path / str(head_start)
        save_version(folder, "old")
        save = SteppedSave(folder)
        save.start()
        save.advance(head_start)

        def opening(path, *arguments, save=save, calls=count(), **keywords):  # noqa: B008
            if threading.current_thread() is not save and next(calls) == opened:
                save.advance(leap)
            return real_open(path, *arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", opening)
            saved = SavedFolder.find(Location(str(folder)))
        save.advance(100)
        version = saved.config.base_model.name
        found.add(version)
        assert {name: saved.content(name) for name in saved.config.files} == VERSIONS[version]
    assert "new" in found and ("old" in found or leap > 1)


def test_a_save_while_the_lm_loads_leaves_the_old_model_whole(model_folder, tmp_path, monkeypatch):
    old, new = (AutoBatchICL.from_pretrained(model_folder).fit(*coded(size)) for size in (6, 9))
    old.save_pretrained(tmp_path)
    load_lm = auto.load_lm
    monkeypatch.setattr(auto, "load_lm", lambda *arguments: new.save_pretrained(tmp_path) or load_lm(*arguments))
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path).predict_proba(TEXTS), old.predict_proba(TEXTS))


def test_the_adapter_is_that_of_the_save_that_was_found(model_folder, tmp_path):
    base = AutoBatchICL.from_pretrained(model_folder)
    wrap(with_lora(base.lm), "mean").fit(TEXTS, LABELS).save_pretrained(tmp_path)
    weights = (tmp_path / ADAPTER_WEIGHTS).read_bytes()
    saved = SavedFolder.find(Location(str(tmp_path)))
    AutoBatchICL.from_pretrained(model_folder).save_pretrained(tmp_path)
    with saved.copy_of_adapter() as copy:
        assert copy.file(ADAPTER_WEIGHTS).read_bytes() == weights and copy.file(ADAPTER_CONFIG)


@pytest.mark.parametrize("sort", ["student", "lm"])
def test_a_command_loads_the_save_that_gave_its_task(model_folder, tmp_path, monkeypatch, sort):
    monkeypatch.chdir(tmp_path)
    old = Student.from_pretrained(OLD_STUDENT)
    old = old if sort == "student" else AutoBatchICL.from_pretrained(model_folder).fit(*coded(6))
    old.save_pretrained("model")
    pd.DataFrame({"text": TEXTS}).to_csv("in.csv", index=False)
    monkeypatch.setattr(InputFiles, "check", lambda *arguments: save_version("model", "new"))
    assert main(["predict", "--model=model", "--input=in.csv", "--output=out.csv"]) == 0
    assert list(pd.read_csv("out.csv")["prediction"]) == list(old.predict(TEXTS))


def test_a_pickled_save_reads_its_files_and_a_dropped_one_closes_them(tmp_path):
    save_version(tmp_path, "old")
    saved = SavedFolder.find(Location(str(tmp_path)))
    copy = pickle.loads(pickle.dumps(saved))
    descriptor = saved.location.held._held[CONFIG]
    del saved
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
    assert copy.content(EXAMPLES) == b"old"
