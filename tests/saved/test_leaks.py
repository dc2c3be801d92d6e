"""What derives from users' texts: a student's weights, uploads, and the disk cache."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from tiny import coded, words, wrap

from batchicl import Student
from batchicl.app.cli.main import main
from batchicl.app.teaching.encoder import count_threads
from batchicl.app.teaching.linear import fold, terms_of
from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.utils.disk_cache import DiskCache


@pytest.fixture(scope="module")
def teacher():
    return wrap(aggregator="reader", disk_cache=False).fit(*coded(9, start=900))


def test_a_students_tables_do_not_tell_the_words_that_it_saw_from_others(teacher, tmp_path):
    """The attacker has the files, and a list of words of which half are in the texts, each twice."""
    names, tables = [words(n, 1) + words(-n, 1) for n in range(1, 121)], []
    for seen in (names[:60], names[60:]):
        student = teacher.distill([f"{text} {seen[n // 2]}" for n, text in enumerate(coded(120)[0])])
        student.save_pretrained(tmp_path)
        tables.append(load_file(tmp_path / "batchicl_student.safetensors"))
    assert all(np.array_equal(tables[0][name], tables[1][name]) for name in tables[0] if ".idf" in name)
    kinds = {name.split(".")[-1] for name in tables[0]}
    assert kinds == {"idf", "coef", "dense", "intercepts", "familiarity", "languages", "non_answers"}
    model = student.predictor_.model
    (terms,) = terms_of([(name,) for name in names], WordTokenizer(model.tokenizer), model.vocabulary)
    for part, counts in enumerate(terms):
        coef = tables[0][f"{part}.coef"].astype(np.float32)
        rows = fold(counts, len(coef))
        for sign in (np.linalg.norm(rows @ coef, axis=1), rows @ np.abs(coef).sum(1), rows @ coef.any(1)):
            assert roc_auc_score(np.arange(120) < 60, sign / rows.sum(1).A1) < 0.7


@pytest.mark.slow
def test_examples_hashes_and_students_go_to_a_public_repo_only_when_the_user_says_so(
    teacher, hub, model_folder, tmp_path
):
    teacher.distill(coded(30)[0]).save_pretrained(tmp_path / "student")
    hub.commit("me/open", {}), hub.commit("me/told", {})
    code = f"""
from batchicl import Student
from batchicl.app.cli.main import main
student = Student.from_pretrained("student")
try:
    student.push_to_hub("me/open")
except ValueError as error:
    print(error)
student.push_to_hub("me/told", private=False)
student.push_to_hub("me/own", include_examples=True)
print([len(Student.from_pretrained(name).predictor_.record.exact_matches) for name in ("me/told", "me/own")])
open("a.csv", "w").write("text,label\\\\nhello there,a\\\\ngood bye,b")
print(main("fit --model {model_folder} --examples a.csv --push me/open --push-examples".split()))"""
    refusal, counts, status = hub.python(code, tmp_path).stdout.splitlines()
    assert "is public" in refusal and (counts, status) == ("[0, 9]", "2") and not hub.files("me/open")


def test_a_student_saved_without_its_examples_has_none_of_their_hashes(teacher, tmp_path):
    teacher.distill(coded(30)[0]).save_pretrained(tmp_path, include_examples=False)
    record = Student.from_pretrained(tmp_path).predictor_.record
    assert not record.exact_matches and not record.trained_rows


@pytest.mark.parametrize("enabled", [True, False])
def test_the_disk_cache_follows_cache_dir_and_can_be_switched_off_and_cleared(tmp_path, monkeypatch, enabled):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "default")
    model = wrap(aggregator="reader", cache_dir=tmp_path / "own", disk_cache=enabled).fit(*coded(9, start=900))
    model.suggest(coded(30)[0], 4), model.distill(coded(30)[0])
    folders = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    assert folders == ({"own/assets/batchicl/answers", "own/assets/batchicl/features"} if enabled else set())
    assert main(["clear-cache", f"--cache-dir={tmp_path}/own"]) == 0 and not list(tmp_path.rglob("*.*"))


def test_cached_answers_are_of_this_version_and_hold_no_failure(tmp_path, monkeypatch):
    model = wrap(aggregator="reader", cache_dir=tmp_path).fit(*coded(9, start=900))
    texts = [*coded(30)[0], "x " * 60_000]
    model.distill(texts)
    assert "NaN" not in next(tmp_path.rglob("*.jsonl")).read_text()
    monkeypatch.setattr("batchicl.lm_setup.package_digest", lambda: "later")
    model.distill(texts)
    assert len(list(tmp_path.rglob("*.jsonl"))) == 2


def test_old_files_expire_and_a_cache_that_cannot_be_written_is_passed_over(tmp_path):
    old = DiskCache(tmp_path).open_folder("answers") / "old"
    old.touch()
    os.utime(old, (0, 0))
    new = old.with_name("new")
    new.touch()
    assert list(DiskCache(tmp_path).open_folder("answers").iterdir()) == [new]
    with pytest.warns(UserWarning, match="Nothing is cached"):
        assert DiskCache(new).open_folder("answers") is None


def test_telemetry_is_off_before_onnx_runtime_can_be_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY"), monkeypatch.setenv("OMP_NUM_THREADS", "4,2")
    code = "import batchicl, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "False"]
    assert count_threads() == 4
