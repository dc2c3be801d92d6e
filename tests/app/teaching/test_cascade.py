import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from tiny import coded, words, wrap

from batchicl.app.answering import jobs
from batchicl.app.cli.main import main
from batchicl.app.teaching import cascade
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictions import Predictions

# The chance that the student agrees, by the rank of its margin from 0 to 1.
STUDENTS = {
    "good": lambda rank: 0.6 + 0.4 * rank**0.3,
    "useless": lambda rank: np.full_like(rank, 0.5),
    "wrong where sure": lambda rank: 1 - rank**4,
    "just short": lambda rank: np.full_like(rank, 0.945),
}


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("name", STUDENTS)
@pytest.mark.parametrize("agreement", [0.95, 0.99])
def test_the_guarantee_holds_in_nine_runs_of_ten(name, agreement, ties):
    chance, ranks = np.random.default_rng(0), np.linspace(0, 1, 20_000)
    agreed, margins = chance.random(len(ranks)) < STUDENTS[name](ranks), ranks.round(1 if ties else 9)
    kept, answered = [], []
    for rows in chance.integers(len(ranks), size=(1_000, cascade.sample_size(agreement))):
        is_sure = margins > cascade.threshold_for(margins[rows], agreed[rows], agreement)
        kept.append((agreed | ~is_sure).mean() >= agreement)
        answered.append(is_sure.mean())
    assert np.mean(kept) >= 0.885  # 0.9, less the error of 1,000 runs
    assert np.mean(answered) > (0.3 if name == "good" and not ties else -1) and (
        name != "useless" or max(answered) < 0.2
    )


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(("share", "signal"), [(0.002, 0), (0.01, 0), (0.01, 3), (0.04, 0), (0.04, 3), (0.002, 5)])
def test_a_class_that_the_student_never_gives_is_kept(share, signal, multilabel):
    chance = np.random.default_rng(0)
    wanted = chance.random(50_000) < share
    rare = expit(chance.normal(size=len(wanted)) + signal * wanted - 12)
    margins = cascade.class_margins(Predictions(np.column_stack([1 - rare, rare]), 0.5 if multilabel else None))[:, 1]
    recalls, sent = [], []
    for _ in range(300):
        rows = chance.integers(len(wanted), size=cascade.MAX_ROWS_FOR_CLASSES)
        rows = rows[: cascade.rows_for_classes(wanted[rows, None].__getitem__, cascade.sample_size(0.97), len(rows))]
        to_lm = margins <= cascade.class_threshold(margins[rows], wanted[rows], wanted[rows])
        recalls.append(to_lm[wanted].mean())
        sent.append(to_lm.mean())
    assert np.mean(np.array(recalls) >= cascade.RECALL) >= 0.865  # 0.9, less the error of 300 runs
    assert np.mean(recalls) > 0.83 and (not signal or np.mean(sent) < 0.15)


@pytest.mark.parametrize(("every", "rows"), [(10, 300), (100, 1_100), (5_000, 3_000), (2_000, 20_000)])
def test_the_sample_grows_until_each_class_that_it_has_is_there_eleven_times(every, rows):
    is_rare = np.arange(1, 20_001) % every == 0
    assert cascade.rows_for_classes(np.column_stack([~is_rare, is_rare]).__getitem__, 300, len(is_rare)) == rows


def test_the_sample_is_of_the_whole_of_a_sorted_file():
    texts = [("first",)] * 9_000 + [("",)] * 5_000 + [(f"last {n}",) for n in range(1_000)]
    sample = cascade.draw_sample(lambda: texts, 2_000, "seed")
    assert len(sample) == 10_000 and ("",) not in sample and 0.88 < sample[:2_000].count(("first",)) / 2_000 < 0.92


@pytest.fixture
def command(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(zip(*coded(9, start=9_000), strict=True), columns=["text", "label"]).to_csv(
        "examples.csv", index=False
    )
    # The student can only guess at the last texts.
    pd.DataFrame({"text": [*coded(1_100)[0], *(words(n, 2) for n in range(200))]}).to_csv("new.csv", index=False)
    return f"predict --model {model_folder} --examples examples.csv --input new.csv --output out.csv".split()


@pytest.mark.slow
def test_a_job_keeps_the_agreement_and_resumes(command, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "LONG_SECONDS", 0)
    assert main(command) == 0 and capsys.readouterr().err.count("--agreement") == 1
    alone, append, command = pd.read_csv("out.csv"), jobs.Journal.append, [*command, "--agreement=0.93"]
    with monkeypatch.context() as patched:
        patched.setattr(jobs.Journal, "append", lambda self, page: append(self, page) if self.pages < 5 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            main(command)
    assert main(command) == 0
    mixed, said = pd.read_csv("out.csv"), capsys.readouterr().err
    by_lm = mixed.answered_by == "lm"
    assert (mixed.prediction == alone.prediction).mean() >= 0.93 and 0.2 < by_lm.mean() < 0.7
    assert np.allclose(mixed.confidence[by_lm], alone.confidence[by_lm], atol=2e-4)
    assert "Resuming after 640" in said and f"The LM answered {by_lm.mean():.1%}" in said
    assert "by class" in said and "  'billing': " in said


def test_a_small_file_goes_to_the_lm_and_its_copies_once(command, monkeypatch):
    pd.DataFrame({"text": coded(10)[0] * 40}).to_csv("new.csv", index=False)
    texts, score = [], LMPredictor.score
    monkeypatch.setattr(
        LMPredictor, "score", lambda self, given, **kw: (texts.extend(given), score(self, given, **kw))[1]
    )
    assert main([*command, "--agreement=0.9"]) == 0
    assert set(pd.read_csv("out.csv").answered_by) == {"lm"} and len(texts) == 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--agreement=97", "such as 0.97"), ("--agreement=0.9 --explain", "every row"), ("--student=x", "--agreement")],
)
def test_bad_flags_are_refused(command, flags, cause, capsys):
    assert main([*command, *flags.split()]) == 2 and cause in capsys.readouterr().err


def test_a_correction_holds_with_a_student_from_before_it():
    model, (query,) = wrap(aggregator="reader").fit(*coded(9, start=9_000)), coded(1, start=7_000)[0]
    student = model.distill(coded(90)[0]).predictor_
    teacher = LMTeacher(model.add_examples([query], ["login"]))
    both = cascade.Cascade(student, teacher, model._predictor.task.read_texts(coded(60, start=300)[0]), 0.9)
    table = both.predict([query, *coded(1, start=8_000)[0]])
    assert list(table.labels(model.classes_)) == ["login", "billing"] and list(table.answered_by) == ["lm", "student"]
