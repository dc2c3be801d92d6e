"""`learn_from`, with teachers that are plain functions or that record what they are told."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny import CODES, coded, coded_sets, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators.reader.features import Featuriser
from batchicl.app.teaching import lessons
from batchicl.app.teaching.examination import Examination

# Each class has six key words, and the examples show only the first. So the rest can be learned only from a teacher.
KEYS = {label: [words(f"{label} {number}", 2) for number in range(6)] for label in CODES}


def made_up(count, start, keys=6):
    labels = [list(KEYS)[row % 3] for row in range(count)]
    return [f"{KEYS[label][row // 3 % keys]} {words(start + row, 1)}" for row, label in enumerate(labels)], labels


EXAMPLES, FILE, NEW = made_up(12, 0, keys=1), made_up(150, 100), made_up(54, 900)
TRUTH = dict(zip([*EXAMPLES[0], *FILE[0]], [*EXAMPLES[1], *FILE[1]], strict=True))


class Recorded:
    """A teacher that keeps its calls."""

    def __init__(self, answer=TRUTH.get):
        self.answer = answer
        self.calls = []

    def __call__(self, texts):
        self.calls.append(texts)
        return list(map(self.answer, texts))

    @property
    def asked(self):
        return [text for call in self.calls for text in call]


def fitted():
    return wrap(aggregator="reader").fit(*EXAMPLES)


def accuracy(model):
    return np.mean(model.predict(NEW[0]) == NEW[1])


@pytest.fixture(scope="module")
def taught():
    teacher = Recorded()
    return fitted().learn_from(teacher, FILE[0], budget=60), teacher


def test_it_learns_what_only_the_teacher_knows_within_the_budget(taught):
    model, teacher = taught
    assert accuracy(fitted()) < 0.7 and accuracy(model) > 0.9
    assert len(teacher.asked) == len(set(teacher.asked)) <= 60 and len(teacher.calls) > 2
    assert set(teacher.calls[0]) <= set(EXAMPLES[0])
    sources = [example.source for example in model.examples_]
    assert sources == ["person"] * 12 + ["Recorded"] * (len(teacher.asked) - len(teacher.calls[0]))


def test_no_order_matters(taught):
    other = wrap(aggregator="reader").fit(EXAMPLES[0][::-1], EXAMPLES[1][::-1])
    other.learn_from(Recorded(), FILE[0][::-1], budget=60)
    assert_array_equal(other.predict_proba(NEW[0]), taught[0].predict_proba(NEW[0]))


def test_the_lm_reads_each_row_once(monkeypatch):
    model, read, run = fitted(), [], Featuriser._run

    def recording(featuriser, lm, queries, exclude):
        read.extend(query.fields for query in queries)
        return run(featuriser, lm, queries, exclude)

    monkeypatch.setattr(Featuriser, "_run", recording)
    model.learn_from(Recorded(), FILE[0], budget=60)
    assert sorted(read) == sorted(zip(FILE[0]))


def test_a_save_keeps_the_sources_and_the_answers(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, progress=False).fit(*EXAMPLES)
    model.learn_from(Recorded(), FILE[0], budget=30)
    for include_state in (True, False):
        model.save_pretrained(tmp_path, include_state=include_state)
        loaded = AutoBatchICL.from_pretrained(tmp_path, progress=False)
        assert [each.source for each in loaded.examples_] == [each.source for each in model.examples_]
        assert_allclose(loaded.predict_proba(NEW[0]), model.predict_proba(NEW[0]), atol=1e-4)


def test_only_a_persons_labels_judge_the_model(taught):
    model = taught[0]
    report = analysis.quality(model)
    assert report.rows == 12 and report.left_out == {"taught": len(model.examples_) - 12}
    assert [row["examples"] for row in report.classes] == [4, 4, 4] and "a teacher labelled" in str(report)
    assert np.isfinite(model.cross_validated_logits()).all()


def test_a_persons_label_outranks_the_teachers():
    model = fitted().learn_from(Recorded(), FILE[0], budget=30)
    (first, label), (second, kept) = model.examples_[12:14]
    assert (second,) not in model.predictor_.exact_matches and (EXAMPLES[0][0],) in model.predictor_.exact_matches
    other = next(name for name in CODES if name != label)
    model.add_examples([first, second], [other, kept])
    assert [each.source for each in model.examples_[12:15]] == ["person", "person", "Recorded"]
    assert model.predict([first])[0] == other


def test_a_teacher_at_chance_is_left_out_after_its_test():
    model, chance = fitted(), random.Random(0)
    before = model.predict_proba(NEW[0])
    teacher = Recorded(lambda text: chance.choice(list(CODES)))
    with pytest.warns(UserWarning, match="its labels are left out. The model is unchanged"):
        model.learn_from(teacher, FILE[0], budget=120)
    assert len(teacher.asked) == 12
    assert_array_equal(model.predict_proba(NEW[0]), before)


def test_a_teacher_that_is_only_lucky_on_the_examples_is_found_out_and_forgotten():
    chance = random.Random(1)
    lucky = set(EXAMPLES[0][:9])

    def answer(text):
        wrong = [label for label in CODES if label != TRUTH[text]]
        return TRUTH[text] if text in lucky else chance.choice(wrong if text in EXAMPLES[0] else list(CODES))

    model, teacher = fitted(), Recorded(answer)
    before = model.predict_proba(NEW[0])
    with pytest.warns(UserWarning, match="9 of 12 examples. It gave the model's answer for .* left out"):
        model.learn_from(teacher, FILE[0], budget=120)
    assert 12 < len(teacher.asked) < 100 and len(model.examples_) == 12
    assert_allclose(model.predict_proba(NEW[0]), before, atol=1e-4)


def test_a_good_teacher_that_is_unlucky_on_the_examples_proves_itself_on_further_checks():
    unlucky = dict(zip(EXAMPLES[0][:3], EXAMPLES[1][1:4], strict=True))
    model = fitted()
    record = lessons.learn_from(model, Recorded((TRUTH | unlucky).get), FILE[0], budget=120)
    assert record.examination.right == 9 and record.examination.checks and accuracy(model) > 0.9
    assert model.examples_[-1].weight == record.examination.weight < 1 and "a weight of" in str(record)


@pytest.mark.parametrize(("accuracy", "least", "most"), [(0.5, 0, 0.025), (0.9, 0.95, 1)])
def test_a_coin_seldom_passes_the_test_on_eight_examples_and_a_good_teacher_nearly_always(accuracy, least, most):
    chance = np.random.default_rng(0)
    passed = []
    for _ in range(300):
        result = Examination(rows=8, answered=8, right=chance.binomial(8, accuracy))
        while result.checks < 48 and not (result.is_proven or result.is_hopeless):
            result = result.with_checks([(1,)] * 4, [(int(chance.random() < accuracy),) for _ in range(4)])
        passed.append(result.is_passed)
    assert least <= np.mean(passed) <= most


def test_checks_that_fail_as_on_a_hard_task_overrule_only_an_unclear_result_on_the_examples():
    clear, unclear = (Examination(20, 20, right, checks=24, agreed=12) for right in (16, 14))
    assert clear.is_passed and clear.is_proven and unclear.is_hopeless and not unclear.is_passed


def test_the_weight_falls_with_the_teachers_score():
    results = [Examination(rows=30, answered=30, right=right) for right in (30, 27, 25, 23, 15)]
    assert [each.is_passed for each in results] == [True, True, True, True, False]
    assert results[0].weight == results[1].weight == 1 > results[2].weight > results[3].weight
    assert "a weight of" in results[2].describe("x") and "weight" not in results[0].describe("x")


def test_it_stops_once_more_would_add_little():
    texts, _ = coded(200, start=100)
    teacher = Recorded(lambda text: next(label for label, code in CODES.items() if code in text))
    record = lessons.learn_from(wrap(aggregator="reader").fit(*coded(12)), teacher, texts, budget=150)
    assert record.calls == len(teacher.asked) < 50 and "would add little" in str(record)


def test_no_answer_and_a_stranger_never_become_labels_and_a_spelling_is_matched():
    def answer(text):
        if text in EXAMPLES[0]:
            return TRUTH[text]
        return {"billing": " Billing", "login": None, "shipping": "parcels"}[TRUTH[text]]

    with pytest.warns(UserWarning, match="not among the classes: 'parcels'"):
        model = fitted().learn_from(Recorded(answer), FILE[0], budget=40)
    assert {example.label for example in model.examples_[12:]} == {"billing"}


def test_a_teacher_that_breaks_off_leaves_the_finished_rounds():
    def answer(text):
        if len(teacher.calls) > 2:
            raise ConnectionError("gone")
        return TRUTH[text]

    model, teacher = fitted(), Recorded(answer)
    with pytest.raises(ConnectionError):
        model.learn_from(teacher, FILE[0], budget=100)
    assert [example.text for example in model.examples_[12:]] == teacher.calls[1]


def test_calibration_rows_examples_and_empty_texts_are_never_asked_about():
    model = wrap(aggregator="reader").fit(*coded(12))
    texts, labels = coded(90, start=100)
    model.calibrate(texts[:60], labels[:60], precision=0.8)
    teacher = Recorded(lambda text: next(label for label, code in CODES.items() if code in text))
    model.learn_from(teacher, [*texts, "", "n/a", *coded(12)[0]], budget=200)
    assert set(teacher.asked[12:]) <= set(texts[60:]) and len(teacher.asked) > 12
    assert list(model.predict(texts[:3], abstain=True)) == labels[:3]


def test_several_labels():
    texts, labels = coded_sets(120)
    truth = dict(zip(texts, labels, strict=True))
    model = wrap(aggregator="reader").fit(texts[:8], labels[:8]).learn_from(Recorded(truth.get), texts, budget=30)
    assert len(model.examples_) > 20 and all(label == truth[text] for text, label in model.examples_)


def test_a_briefed_teacher_gets_the_nearest_examples_but_never_the_row_that_tests_it(capsys):
    class Briefed:
        name = "briefed"
        reads_examples = True
        one_warning = nullcontext

        def __init__(self):
            self.questions = []

        def announce(self, brief, candidates, calls):
            assert not self.questions
            return f"Sending up to {calls} rows."

        def ask(self, brief, questions):
            self.questions += questions
            return [(brief.classes.index(TRUTH[question.text[0]]),) for question in questions]

    teacher, twin = Briefed(), EXAMPLES[0][0] + "."
    TRUTH[twin] = EXAMPLES[1][0]
    model = wrap(aggregator="reader").fit([*EXAMPLES[0], twin], [*EXAMPLES[1], TRUTH[twin]])
    model.learn_from(teacher, FILE[0], budget=130)
    assert "Sending up to 130 rows." in capsys.readouterr().err
    for (text,), examples in teacher.questions:
        shown = [example for (example,), _ in examples]
        assert len(shown) == 8 and set(shown) <= {*EXAMPLES[0], twin}
        assert text.rstrip(".") not in [example.rstrip(".") for example in shown]
    assert twin in [text for (text,), _ in teacher.questions]


@pytest.mark.parametrize(
    ("teacher", "texts", "budget", "message"),
    [
        ("gpt", FILE[0], 30, "A teacher is"),
        (Recorded(), FILE[0], 0, "from 1 to"),
        (Recorded(), FILE[0], 10_000, "Student.from_labels"),
        (Recorded(), ["", EXAMPLES[0][0]], 30, "nothing to ask"),
        (lambda texts: ["login"], FILE[0], 30, "returned 1 labels"),
    ],
)
def test_bad_input_is_refused(teacher, texts, budget, message):
    with pytest.raises(ValueError, match=message):
        fitted().learn_from(teacher, texts, budget)
