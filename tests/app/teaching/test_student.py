import copy
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from serving import serving
from sklearn.linear_model import LogisticRegression
from tiny import CODES, HEADINGS, coded, coded_sets, tiny_tokenizer, words, wrap
from tokenizers import Tokenizer
from tqdm import tqdm

from batchicl import AutoBatchICL, Student, analysis
from batchicl.app.cli.main import main
from batchicl.app.teaching import features, linear, regression
from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.lm_predictor import LMPredictor

SECRET = "Zyxqwv Plumbingham owes 4417"
NEW, TRUTH = coded(60, start=5_000)


@pytest.fixture(scope="module")
def teacher():
    texts, labels = coded(9, start=900)
    return wrap(aggregator="reader").fit([*texts, SECRET], [*labels, "login"], instruction="Ask Quibblesworth.")


@pytest.fixture(scope="module")
def distilled(teacher, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # the `assets` fixture does this only once a test has begun
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path_factory.getbasetemp() / "assets")
        return teacher.distill(coded(120)[0])


@pytest.fixture
def student(distilled):
    """A copy is enough, since a correction gives a student a new predictor and leaves the old one alone."""
    return copy.copy(distilled)


@pytest.fixture
def scored(monkeypatch):
    """The texts that the LM answers."""
    texts, score = [], LMPredictor.score
    monkeypatch.setattr(
        LMPredictor, "score", lambda self, given, **kw: (texts.extend(given), score(self, given, **kw))[1]
    )
    return texts


def test_it_gives_its_teachers_answers_on_new_texts(teacher, student):
    assert list(student.classes_) == list(teacher.classes_) and student.agreement_ > 0.9
    assert (student.predict(NEW) == teacher.predict(NEW)).mean() > 0.9
    assert np.abs(student.predict_proba(NEW) - teacher.predict_proba(NEW)).mean() < 0.1
    assert "120 of the LM's answers" in repr(student) and student.predict([]).shape == (0,)


def test_answers_depend_on_neither_the_order_of_the_texts_nor_the_batch(teacher, student):
    probabilities = student.predict_proba(NEW)
    assert np.array_equal(teacher.distill(coded(120)[0][::-1] * 2).predict_proba(NEW), probabilities)
    assert np.allclose([student.predict_proba([text])[0] for text in NEW], probabilities, atol=1e-5)


def test_hashed_runs_equal_those_of_a_loop():
    texts = ["The cat", "", "the  CAT sat", "日本 🙂", "a"]
    tokenizer = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    ((characters, _, _),) = linear.terms_of([(text,) for text in texts], WordTokenizer(tokenizer), 384)
    spaced = [f" {' '.join(text.casefold().split())} " for text in texts]
    runs = [[text[at : at + n] for n in linear.CHARACTER_RUNS for at in range(len(text) - n + 1)] for text in spaced]
    slow = [[sum(map(first.count, second)) for second in runs] for first in runs]
    assert (characters @ characters.T).toarray().tolist() == slow


def features_of(texts):
    """Return a regression, the features of some pairs, and those features written out as one dense matrix."""
    tokenizer = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    fit = regression.Regression(tokenizer, np.random.default_rng(0).normal(size=(384, 8)).astype(np.float32), False)
    found = features.Features(texts, np.ones(len(texts)), tokenizer, fit.vectors, fit._idfs(2))
    table = found.per_column(np.eye(len(found.squares), dtype=np.float32))
    return fit, found, np.concatenate([block @ table for _, block in found.blocks()])


@pytest.mark.parametrize("block", [100, 10**6])
def test_the_tables_equal_the_regression_that_they_come_from(monkeypatch, block):
    monkeypatch.setattr(features, "MIN_TEXTS", 1)  # or rare terms are learned in other columns than their own
    monkeypatch.setattr(features, "BLOCK_CHARACTERS", block)
    texts = [(words(n, 3), words(n // 2, 2)) for n in range(40)]
    fit, found, points = features_of(texts)
    coef = np.random.default_rng(0).normal(size=(points.shape[1], 4)).astype(np.float32)
    model = linear.LinearModel(found.tables(coef) | {"familiarity": np.ones(3)}, fit.tokenizer, 384)
    assert np.allclose(model(texts).logits, (points @ coef)[:, :-1], atol=5e-3)


def test_the_weighted_logistic_fit_equals_scikit_learns(monkeypatch):
    monkeypatch.setattr(features, "BLOCK_CHARACTERS", 300)
    monkeypatch.setattr(regression, "STEPS", 300)
    monkeypatch.setattr(regression, "TOLERANCE", 0)
    texts, labels, weights = (
        [(words(n, 3), words(n // 2, 2)) for n in range(40)],
        np.arange(40) % 3,
        1 + np.arange(40) % 4,
    )
    fit, found, points = features_of(texts)
    rows = regression.TrainingRows.of(texts, np.eye(3)[labels], labels == 0, weights)
    coef = fit._fit_logistic(found, rows, np.zeros(3, np.float32), np.arange(40) < 30, tqdm(disable=True))
    peer = LogisticRegression(C=1 / regression.PENALTY, fit_intercept=False, tol=1e-8, max_iter=1_000)
    slow = [peer.fit(points[:30], each[:30], weights[:30]).coef_ for each in (labels, labels == 0)]
    assert np.allclose(coef, np.concatenate(slow).T, atol=0.02)


def test_it_asks_no_more_than_allowed_and_resumes(teacher, scored, monkeypatch):
    texts, score = coded(400, start=20_000)[0], LMPredictor.score

    def failing(self, given, **options):
        if len(scored) > 60:
            raise KeyboardInterrupt
        return score(self, given, **options)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LMPredictor, "score", failing)
        teacher.distill(texts, answers=130)
    assert 60 < len(scored) < 130
    teacher.distill(texts, answers=130)
    assert len(scored) == len(set(scored)) == 130


def test_it_stops_once_agreement_levels_off(teacher, scored):
    teacher.distill(coded(1_200, start=30_000)[0], answers=1_200)
    assert len(scored) < 900


def test_several_labels():
    teacher = wrap(aggregator="reader").fit(*coded_sets(32, start=900))
    student, texts = teacher.distill(coded_sets(160)[0]), coded_sets(40, start=500)[0]
    assert np.mean([a == b for a, b in zip(student.predict(texts), teacher.predict(texts), strict=True)]) > 0.8


def test_pairs_whose_overlap_decides():
    def pairs(numbers):
        return [(words(n, 4), words(n if n % 2 else -n - 10**6, 3)) for n in numbers], [n % 2 for n in numbers]

    student = wrap(aggregator="reader").fit(*pairs(range(900, 924))).distill(pairs(range(120))[0])
    texts, labels = pairs(range(500, 540))
    assert (student.predict(texts) == labels).mean() > 0.85


def test_off_topic_texts_are_out_of_its_scope():
    other = [f"{n} what is the WEATHER like today?" for n in range(40)]
    teacher = wrap(aggregator="reader").fit(*coded(9, start=900), off_topic=other[:10])
    student = teacher.distill([*coded(90)[0], *other[10:35]])
    assert student.in_scope(other[35:]).max() < 0.5 < np.median(student.in_scope(NEW))


def test_it_knows_a_topic_that_its_file_lacked(student):
    other = [f"what is the WEATHER like on day {n}?" for n in range(15)]
    assert student.in_scope(other).max() < 0.5 and np.median(student.in_scope(NEW)) > 0.9
    texts = [*coded(135, start=6_000)[0], f"Hello,\n{NEW[0]}"]
    (topic,) = analysis.summarise(student, [*other, *texts]).unfamiliar
    assert topic.rows == list(range(15)) and not analysis.summarise(student, texts).unfamiliar


def test_corrections_hold_and_are_saved(student, tmp_path):
    assert student.predict([SECRET])[0] == "login" and student.predict(NEW[:1])[0] == "billing"
    student.add_examples([NEW[0], SECRET], ["shipping", "billing"]).save_pretrained(tmp_path)
    assert list(Student.from_pretrained(tmp_path).predict([NEW[0], SECRET])) == ["shipping", "billing"]
    with pytest.raises(ValueError, match="cannot learn a new class"):
        student.add_examples(["hello"], ["greeting"])


def test_it_looks_past_a_quoted_reply(student):
    quoted = f"{NEW[0]}\n\n" + "> parcel courier parcel courier\n" * 3
    assert np.allclose(student.predict_proba([quoted]), student.predict_proba(NEW[:1]))


def test_a_guarantee_is_set_anew_for_the_student_and_survives_saving(tmp_path):
    teacher = wrap(aggregator="reader").fit(*coded(9, start=900))
    teacher.calibrate(NEW, TRUTH, precision=0.8)
    (student := teacher.distill(coded(90)[0] + NEW)).save_pretrained(tmp_path)
    assert "90 of" in repr(student)
    texts = [*coded(30, start=700)[0], ""]
    answers = list(Student.from_pretrained(tmp_path).predict(texts, abstain=True))
    assert answers == list(student.predict(texts, abstain=True)) and answers[-1] is None and any(answers)


def test_its_files_hold_no_text_and_load_without_torch(student, tmp_path):
    student.add_examples(["Ottoline Featherstonehaugh"], ["login"]).save_pretrained(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".md"}
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir()).lower()
    assert not any(word in content for word in (b"zyxqwv", b"quibblesworth", b"ottoline", b"courier"))
    code = f"""
import batchicl, json, sys
found = batchicl.Student.from_pretrained({str(tmp_path)!r}).predict_proba({NEW}).tolist()
print(json.dumps([found, sorted({{"torch", "transformers", "sklearn"}} & set(sys.modules))]))"""
    found, imported = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not imported and np.array_equal(found, student.predict_proba(NEW))


def test_models_and_students_are_not_taken_for_each_other(teacher, student, tmp_path):
    teacher.save_pretrained(tmp_path / "model")
    student.save_pretrained(tmp_path / "student")
    with pytest.raises(FileExistsError, match="holds a model with an LM"):
        student.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="is not a student"):
        Student.from_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=r"Student\.from_pretrained"):
        AutoBatchICL.from_pretrained(tmp_path / "student")
    (path := tmp_path / "student/batchicl_student.safetensors").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        Student.from_pretrained(tmp_path / "student")


@pytest.mark.parametrize(("texts", "answers"), [(["a"] * 500, 3_000), (NEW, 5), (NEW, 10**6)])
def test_bad_input_is_refused_before_any_pass(teacher, scored, texts, answers):
    with pytest.raises(ValueError, match="20"):
        teacher.distill(texts, answers=answers)
    assert not scored


def test_it_goes_to_the_hub_and_back(student, hub, tmp_path):
    student.save_pretrained(tmp_path / "student")
    code = f"""
from batchicl import Student
Student.from_pretrained({str(tmp_path / "student")!r}).push_to_hub("me/quick")
print(list(Student.from_pretrained("me/quick").predict({NEW})))"""
    assert hub.python(code).stdout.strip() == str(list(student.predict(NEW))) and hub.private == {"me/quick"}
    assert b"Student.from_pretrained('me/quick')" in hub.files("me/quick")["README.md"]


def test_the_commands_make_and_use_one(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(zip(*coded(9, start=900), strict=True), columns=["text", "label"]).to_csv("examples.csv", index=False)
    pd.DataFrame({"id": range(61), "message": [*NEW, ""]}).to_csv("new.csv", index=False)
    assert main(f"distill --model {model_folder} --examples examples.csv --input new.csv --save quick".split()) == 0
    assert "held-out" in capsys.readouterr().out
    predict = ["predict", "--model", "quick", "--input", "new.csv", "--output", "out.csv", "--probabilities"]
    assert main(predict) == 0
    plain = pd.read_csv("out.csv")[:-1]
    assert list(plain.prediction) == list(Student.from_pretrained("quick").predict(NEW))
    assert main([*predict, "--prior", *(f"{label}={1 + 99 * (label == 'login')}" for label in CODES)]) == 0
    assert (pd.read_csv("out.csv").probability_login[:-1] >= plain.probability_login).all()
    assert pd.read_csv("out.csv").probability_login.mean() > plain.probability_login.mean() + 0.05
    assert main([*predict, "--explain"]) == 2 and "needs its teacher" in capsys.readouterr().err


@pytest.mark.slow
def test_it_is_served_and_corrected(student, tmp_path):
    student.save_pretrained(tmp_path / "quick")
    with serving(tmp_path / "quick", "--corrections", str(tmp_path / "corrections.jsonl")) as (_, ask):
        assert [each["prediction"] for each in ask("/predict", {"texts": NEW})[1]["answers"]] == list(
            student.predict(NEW)
        )
        assert ask("/examples", {"texts": NEW[:1], "labels": ["login"]})[0] == 200
        assert ask("/examples", {"texts": NEW[:1], "labels": ["weather"]})[0] == 422
    with serving(tmp_path / "quick", "--corrections", str(tmp_path / "corrections.jsonl")) as (_, ask):
        assert ask("/predict", {"texts": NEW[:1]})[1]["answers"][0]["prediction"] == "login"
        before = ask("/health")[1]["version"]
        assert ask("/examples", {"texts": NEW[:1]}, method="DELETE")[0] == 200
        while ask("/health")[1]["version"] == before:
            time.sleep(0.02)
        assert ask("/predict", {"texts": NEW[:1]})[1]["answers"][0]["prediction"] == student.predict(NEW)[0] != "login"


def test_copies_are_computed_once(teacher, scored):
    assert np.array_equal(*teacher.predict_proba(NEW[:2] * 75)[[0, 148]]) and len(scored) == 2


@pytest.mark.parametrize("heading", HEADINGS)
def test_a_message_after_a_heading_is_read(student, heading):
    clean, headed = (
        student.predict(texts) for texts in (NEW, [f"I need some help please.\n{heading}\n{text}" for text in NEW])
    )
    assert (clean == headed).mean() >= 0.97
