"""A built wheel works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pandas as pd
import pytest
from serving import serving
from tiny import coded, wrap
from training import arguments

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_all_that_it_needs_to_train_and_predict(tmp_path, model_folder, labelled_file):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for folder in ("batchicl", "configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, *tmp_path.glob("*.whl")], check=True)
    for folder, copy in ((source / "batchicl", "batchicl"), (source / "configs", "batchicl/configs")):
        files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        assert [file for file in files if not (installed / copy / file).exists()] == []

    def batchicl(*flags):
        # -S skips the hook of the editable install, which would supply whatever the wheel lacks.
        paths = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
        command = [sys.executable, "-S", installed / "bin/batchicl", *flags]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)

    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.episodes": 8}
    batchicl(*arguments("finetune", "run", **settings, **{"data.validation_episodes": 4}))
    batchicl("predict", "--model=run/model", "--examples", labelled_file, "--input", labelled_file, "--output=out.csv")
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 71


def test_the_light_distribution_follows_the_whole_one():
    whole, light = (tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", "light"))
    assert light["version"] == whole["version"] and set(light["dependencies"]) < set(whole["dependencies"])
    assert light["optional-dependencies"]["serve"] == whole["optional-dependencies"]["serve"]


@pytest.mark.slow
def test_the_light_wheel_runs_a_student_in_a_fresh_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("batchicl", "light"):
        shutil.copytree(ROOT / folder, Path("source", folder), ignore=shutil.ignore_patterns("__pycache__", "build"))
    venv.create("fresh", symlinks=True)
    python = str(tmp_path / "fresh/bin/python")
    install = ["install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", "./source/light[serve]"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    assert not list(Path("fresh").glob("lib/*/site-packages/torch"))
    student = wrap(aggregator="reader").fit(*coded(9, start=900)).distill(coded(120)[0])
    student.save_pretrained("student")
    texts = [*coded(80, start=5_000)[0], "Hello,\n\nmy parcel is with the courier. It is late.\n\nThanks"]
    pd.DataFrame({"text": texts, "day": "5 March 2026"}).to_excel("new.xlsx", index=False)

    def batchicl(flags):
        return subprocess.run(["fresh/bin/batchicl", *flags.split()], capture_output=True, text=True)

    assert batchicl("predict --model student --input new.xlsx --output out.parquet").returncode == 0
    assert list(pd.read_parquet("out.parquet")["prediction"]) == list(student.predict(texts))
    assert "billing" in batchicl("summarise new.xlsx --model student --by day --report summary.html").stdout
    assert "batchicl-light" in batchicl("summarise new.xlsx").stderr
    assert "only with --check" in batchicl("label new.xlsx --output labels.jsonl").stderr
    page = ROOT / "batchicl/app/labelling/page"  # which the checks that `summarise` recommends are made on
    installed = Path("fresh").glob("lib/*/site-packages/batchicl/app/labelling/page/*")
    assert {file.name for file in installed} == set(os.listdir(page))
    monkeypatch.setattr(sys, "executable", python)
    with serving("student") as (_, ask):
        assert ask("/predict", {"texts": texts[:1]})[1]["answers"][0]["prediction"] == "billing"
