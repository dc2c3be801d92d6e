"""A built wheel works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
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
