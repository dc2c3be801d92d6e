"""A summary recommends only what the install and the model can run."""

import shlex
import tomllib
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from tiny import coded

from batchicl.cli import main, summarise

ROOT = Path(__file__).parents[2]
STUDENT = str(ROOT / "tests/format_4/student")


def test_the_light_install_has_the_labelling_page():
    patterns = tomllib.loads((ROOT / "light/pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    files = [f"page/{file.name}" for file in (ROOT / "batchicl/cli/labelling/page").iterdir()]
    assert files and all(any(fnmatch(file, each) for each in patterns if "/" in each) for file in files)


def test_without_the_server_the_checks_are_made_in_a_spreadsheet(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("batchicl.utils.extras.find_spec", lambda name: None)
    pd.DataFrame({"text": coded(30)[0]}).to_csv("new.csv", index=False)
    assert main(["summarise", "new.csv", "--model", STUDENT]) == 0
    command = capsys.readouterr().out.partition("Next: batchicl ")[2].partition(";")[0]
    assert command.startswith("suggest") and main(shlex.split(command)) == 0
    assert len(pd.read_csv("new_checked.csv")) == 16


@pytest.mark.parametrize("is_student", [False, True])
def test_only_a_model_with_an_lm_is_asked_for_rows_of_a_new_topic(is_student):
    summary = SimpleNamespace(shares=pd.DataFrame({"share": [1.0]}), checks=50, unfamiliar=["a topic"])
    flags = SimpleNamespace(model="m", examples=None, input=["new.csv"])
    step = summarise._next_step(summary, flags, SimpleNamespace(is_student=is_student))
    assert step == (None if is_student else "batchicl suggest new.csv --model m --output new_topic.csv")
