import doctest
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny import CODES, coded, coded_sets, words, wrap

from batchicl import Student
from batchicl.app.cli.main import main
from batchicl.app.teaching import from_labels, input_labels, labelled_texts, regression
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.task.origins import Origin
from batchicl.utils.hashing import row_digest

TEXTS, LABELS = coded(90)
NEW, TRUTH = coded(60, start=5_000)


@pytest.fixture(scope="module")
def base():
    return wrap(aggregator="reader", disk_cache=False).fit(*coded(9, start=900))


@pytest.fixture
def learn(base):
    return lambda texts, labels: Student.from_labels(texts, labels, base_model=base, progress=False)


@pytest.fixture
def asked(monkeypatch):
    """The texts that the LM is asked about."""
    texts, ask = [], LMTeacher._ask
    monkeypatch.setattr(LMTeacher, "_ask", lambda self, batch: (texts.extend(batch.values()), ask(self, batch))[1])
    return texts


def test_it_learns_with_no_fitted_model_and_says_what_its_figure_is(model_folder, capsys):
    student = Student.from_labels(TEXTS, LABELS, base_model=model_folder)
    assert list(student.predict(NEW)) == TRUTH and student.agreement_ == 1
    assert "90 labelled texts. Its accuracy against the given labels is 100.0% on 22" in capsys.readouterr().err
    assert "LM" not in repr(student)
    other = [f"what is the WEATHER like on day {n}?" for n in range(15)]
    assert student.in_scope([*other, "n/a"]).max() < 0.5 and np.median(student.in_scope(NEW)) > 0.9


def test_the_example_in_its_docstring_runs(base):
    (example,) = doctest.DocTestParser().get_examples(Student.from_labels.__doc__)
    assert eval(example.source, {"Student": Student, "model": base, "texts": TEXTS, "labels": LABELS})[0] in CODES


def test_order_repetition_and_rows_with_no_label_change_nothing(learn):
    rows = [*zip(TEXTS, LABELS, strict=True), (TEXTS[0].upper(), "login")]
    wanted = learn(*zip(*rows, strict=True)).predict_proba(NEW)
    rows = [*rows, *rows, ("skipped", None), (None, float("nan")), ("blank", " ")]
    random.Random(0).shuffle(rows)
    assert_array_equal(learn(*map(iter, zip(*rows, strict=True))).predict_proba(NEW), wanted)


def test_copies_vote(learn):
    student = learn([*TEXTS, *["qqq zzz"] * 100], [*LABELS, *["billing"] * 25, *["login"] * 75])
    assert "91 labelled" in repr(student) and student.predict(["qqq zzz"])[0] == "login"
    assert 0.02 < student.predict_proba(["qqq zzz"])[0, 0] < 0.4


@pytest.mark.parametrize("values", [(3, 10, -2), (True, False, False), (0.5, 1.5, 2.5), np.arange(3)])
def test_labels_keep_their_type_through_a_save(learn, values, tmp_path):
    label_of = dict(zip(CODES, values, strict=True))
    learn(TEXTS, [label_of[label] for label in LABELS]).save_pretrained(tmp_path)
    found = Student.from_pretrained(tmp_path).predict(NEW)
    assert list(found) == [label_of[label] for label in TRUTH] and found.dtype == np.array(values).dtype


def test_several_labels_as_lists_or_as_a_table(learn):
    (texts, labels), (new, truth) = coded_sets(160), coded_sets(40, start=500)
    student = learn([*texts, "skipped"], [*labels, None])
    assert student.predict(new) == list(map(sorted, truth)) and student.agreement_ > 0.9
    table = pd.DataFrame([{name: name in own for name in CODES} for own in labels])
    assert_array_equal(learn(texts, table).predict_proba(new), student.predict_proba(new))


def test_pairs_whose_overlap_decides(learn):
    pairs = [{"first": words(n, 4), "second": words(n if n % 2 else -n - 10**6, 3)} for n in range(160)]
    labels = np.arange(160) % 2
    assert (learn(pairs[:120], labels[:120]).predict(pairs[120:]) == labels[120:]).mean() > 0.9


@pytest.mark.parametrize("negligible", [regression.NEGLIGIBLE_SHARE, 1])
def test_with_noisy_labels_it_is_calibrated_and_keeps_the_shares(learn, monkeypatch, negligible):
    for module in (regression, from_labels):  # as with many rows, where nothing is fitted twice
        monkeypatch.setattr(module, "NEGLIGIBLE_SHARE", negligible)
    chance = np.random.default_rng(0)
    has_cue = chance.random(2_400) < 0.2
    truth = np.where(has_cue, 0.6, 0.05)
    texts = [f"{words(n, 3)} {'refund' if cue else 'parcel'}" for n, cue in enumerate(has_cue)]
    student = learn(texts[:1_600], chance.random(1_600) < truth[:1_600])
    found = student.predict_proba(texts[1_600:])[:, 1]
    assert abs(found.mean() - truth.mean()) < 0.03 and np.abs(found - truth[1_600:]).mean() < 0.09
    assert 0.78 < student.agreement_ < 0.94


def test_it_knows_its_rows_and_saves_their_hashes_only_with_the_examples(learn, tmp_path):
    student = learn([f"<p>{TEXTS[0]}</p>", *TEXTS[1:]], LABELS).add_examples([NEW[0]], ["login"])
    known = {row_digest([text]) for text in [f"<p>{TEXTS[0]}</p>", *TEXTS, NEW[0]]}
    with pytest.warns(UserWarning, match="Leaving out 91 calibration rows"):
        student.calibrate([*TEXTS, *NEW], [*LABELS, *TRUTH], precision=0.8)
    student.save_pretrained(tmp_path / "own")
    student.save_pretrained(tmp_path / "shared", include_examples=False)
    own, shared = (Student.from_pretrained(tmp_path / name) for name in ("own", "shared"))
    assert student.known_rows() == own.known_rows() == known and not shared.known_rows()
    assert list(own.predict(NEW, abstain=True)) == list(student.predict(NEW, abstain=True))
    assert row_digest([TEXTS[1]]) not in (tmp_path / "own/batchicl_config.json").read_text()
    cards = [(tmp_path / name / "README.md").read_text() for name in ("own", "shared")]
    assert ["each labelled text" in card for card in cards] == [True, False] and "given labels" in cards[0]
    code = f"""
import batchicl, json, sys
found = batchicl.Student.from_pretrained({str(tmp_path / "own")!r}).predict_proba({NEW}).tolist()
print(json.dumps([found, "torch" in sys.modules]))"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == [
        student.predict_proba(NEW).tolist(),
        False,
    ]


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a"] * 1_000_001, [0] * 1_000_001, "up to 1,000,000"),
        (itertools.repeat("a"), itertools.repeat(0), "up to 1,000,000"),
        (TEXTS[:6] * 9, LABELS[:6] * 9, "at least 20 distinct"),
        (TEXTS, [None] * 90, "there are 0"),
        (TEXTS, LABELS[1:], "90 texts but 89 labels"),
        (TEXTS, ["one"] * 90, "two classes"),
        (coded(300)[0], range(300), "up to 200 classes"),
        (TEXTS, [{"team": label} for label in LABELS], "for generation"),
        (["a", "b", None, *TEXTS], [None, None, "login", *LABELS], r"texts\[2\] is missing"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(texts, labels, message):
    with pytest.raises(ValueError, match=message):
        Student.from_labels(texts, labels, base_model="/no/such/folder")


def test_beside_a_few_labels_the_lm_answers_only_other_texts(base, asked):
    student = base.distill([*TEXTS, *NEW, TEXTS[0].upper()], [*LABELS, *[None] * 61], answers=40)
    assert len(asked) == 40 and {text for (text,) in asked} <= set(NEW)
    assert "90 labelled texts and 40 of the LM's answers. It agrees" in repr(student)
    assert row_digest([TEXTS[0]]) in student.known_rows()
    with pytest.raises(ValueError, match="'weather' are not among the model's classes"):
        base.distill(TEXTS, ["weather", *LABELS[1:]])


def test_answers_that_contradict_many_labels_are_not_kept(base, asked, monkeypatch):
    monkeypatch.setattr(from_labels, "JUDGING_LABELS", 50)
    monkeypatch.setattr("batchicl.app.teaching.distillation.ENOUGH_AGREEMENT", 2)
    other = dict(zip(CODES, np.roll(list(CODES), 1).tolist(), strict=True))
    student = base.distill([*TEXTS, *coded(300, start=2_000)[0]], [*map(other.get, LABELS), *[None] * 300])
    assert 0 < len(asked) < 300 and "LM" not in repr(student)
    assert (student.predict(NEW) == list(map(other.get, TRUTH))).mean() > 0.9


def test_it_learns_the_examples_that_a_teacher_labelled_by_their_weights():
    taught = [f"qqq zzz xxx {n}" for n in range(8)]
    model, (texts, labels) = wrap(aggregator="reader", disk_cache=False), coded(9, start=900)
    task = model.fit([*texts, *taught], [*labels, *["login", "billing"] * 4]).predictor_.task
    for weights, wanted in (((1, 0.05), "login"), ((0.05, 1), "billing")):
        model.fit_task(task.with_origins([Origin()] * 9 + [Origin("big", weight) for weight in weights * 4]))
        assert model.distill(TEXTS).predict(["qqq zzz xxx"])[0] == wanted


@pytest.fixture
def distill(model_folder, tmp_path, monkeypatch, capsys):
    """Runs the command on a file with these columns, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(zip(*coded(9, start=900), strict=True), columns=["text", "label"]).to_csv("ex.csv", index=False)

    def run(flags, **columns):
        pd.DataFrame(columns).to_csv("in.csv", index=False, sep=";")
        status = main(f"distill --model {model_folder} --input in.csv --save out {flags}".split())
        return status, "".join(capsys.readouterr())

    return run


def test_with_no_examples_the_command_gives_what_python_gives(distill, learn):
    columns = {"id": range(91), "Message": [*TEXTS, "open"], "Category": [*LABELS, ""], "prediction": "login"}
    status, said = distill("--dtype float32", **columns)
    assert status == 0 and "labels of 90 rows from 'Category' in in.csv" in said and "skipping 1 " in said
    assert_allclose(Student.from_pretrained("out").predict_proba(NEW), learn(TEXTS, LABELS).predict_proba(NEW))
    assert main(["predict", "--model", "out", "--input", "in.csv", "--output", "answers.csv"]) == 0


def test_the_command_joins_files_and_keeps_calibration_rows_new(distill):
    pd.DataFrame({"text": NEW, "label": TRUTH}).to_json("more.jsonl", orient="records", lines=True)
    status, said = distill("--input more.jsonl --calibration more.jsonl --precision 0.8", text=TEXTS, label=LABELS)
    assert status == 0 and "labels of 150 rows" in said and "from 90 labelled texts" in said
    assert any(Student.from_pretrained("out").predict(NEW, abstain=True))


@pytest.mark.parametrize(
    ("flags", "column", "labels", "questions", "line"),
    [
        ("", "label", LABELS, 0, "90 rows from 'label' in in.csv. The LM answers no row."),
        ("--answers 25", "team", [*map(str.upper, LABELS[:50]), *[""] * 40], 25, "up to 25 of the other 40 rows"),
        ("--ignore-labels", "label", ["weather"] * 90, 90, "Taking no labels"),
        ("", "prediction", LABELS, 90, "Taking no labels"),
        ("", "channel", ["web", "mail"] * 45, 90, "Taking no labels"),
    ],
)
def test_with_examples_the_lm_answers_only_rows_with_no_label(distill, asked, flags, column, labels, questions, line):
    status, said = distill(f"--examples ex.csv --no-disk-cache {flags}", text=TEXTS, **{column: labels})
    assert status == 0 and line in said and len(set(asked)) == questions
    assert list(Student.from_pretrained("out").predict(NEW)) == TRUTH


def test_earlier_answers_are_labels_once_they_are_named(distill, asked):
    assert "no obvious column of labels" in distill("", text=TEXTS, prediction=LABELS)[1]
    assert distill("--label-column prediction", text=TEXTS, prediction=LABELS)[0] == 0 and not asked


def test_the_command_refuses_before_it_loads_a_model(distill, monkeypatch):
    monkeypatch.delattr("batchicl.lm_model.LMModel.from_pretrained")
    status, said = distill("--examples ex.csv", text=TEXTS, label=["weather", *LABELS[1:]])
    assert status == 2 and "'weather' are not among the model's classes" in said and "--ignore-labels" in said
    assert "--instruction needs --examples" in distill("--instruction Route.", text=TEXTS, label=LABELS)[1]
    for module in (input_labels, labelled_texts):
        monkeypatch.setattr(module, "MAX_ROWS", 89)
    assert "up to 89 labelled rows" in distill("", text=TEXTS, label=LABELS)[1] and not Path("out").exists()
