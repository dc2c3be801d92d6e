import numpy as np
import pandas as pd
import pytest
from tiny import coded, coded_sets, wrap

from batchicl import Student, analysis
from batchicl.task.non_answers import has_no_content
from batchicl.task.task import Task

NON_ANSWERS = ["n/a", "N.A.", "#N/A", "-", "...", "?", "none", "NULL", "No comment!", "nothing", "Nothing to add."]
NON_ANSWERS += ["Don't know", "I don\u2019t know", "no", "-99", "12345", "👍", "", "<p>&nbsp;</p>", "<p>(none)</p>"]
TEXTS, LABELS = coded(9)


@pytest.mark.parametrize("text", NON_ANSWERS)
def test_a_non_answer_has_no_content_unless_another_field_has(text):
    assert has_no_content((text,)) and not has_no_content((text, "It is late."))


@pytest.mark.parametrize(
    "text", ["Refund", "No signal", "Nothing works", "I don't know my PIN", "Error 404", "5/5", "退款"]
)
def test_a_short_text_may_have_content(text):
    assert not has_no_content((text,))


@pytest.mark.parametrize(
    ("example", "admitted", "refused"), [("No.", "nothing", "404"), ("500", "404", "n/a"), ("So late 😡", "👍", "n/a")]
)
def test_an_example_gives_its_form_a_class(example, admitted, refused):
    forms = Task.parse([*TEXTS, example], [*LABELS, "login"]).non_answers
    assert not has_no_content((admitted,), forms) and has_no_content((refused,), forms)


def test_where_examples_are_as_short_only_an_empty_text_has_no_content():
    forms = Task.parse(["great", "so dull", "awful"], ["good", "bad", "bad"]).non_answers
    assert [has_no_content((text,), forms) for text in ("nothing", "👍", "")] == [False, False, True]


def test_non_answers_are_out_of_scope_for_a_model_and_its_saved_student(tmp_path):
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    model.distill(coded(40, start=100)[0]).save_pretrained(tmp_path)
    for each in (model, Student.from_pretrained(tmp_path)):
        assert not each.in_scope(NON_ANSWERS).any() and set(each.predict(NON_ANSWERS)) <= set(LABELS)
        assert each.add_examples(["n/a"], ["login"]).in_scope(["n/a"])[0] == 1
    assert model.distill(coded(40, start=100)[0]).in_scope(["none"])[0] > 0


def test_with_several_labels_an_example_that_has_none_gives_non_answers_no_class():
    texts, labels = coded_sets(16)
    model = wrap(aggregator="reader").fit([*texts, "n/a"], [*labels, []])
    assert not model.in_scope(NON_ANSWERS).any()


def test_non_answers_teach_nothing_as_unlabelled_texts():
    queries = coded(20, start=100)[0]
    for real in (queries, None):
        clean = wrap(aggregator="reader").fit(TEXTS, LABELS, unlabelled=real)
        mixed = wrap(aggregator="reader").fit(TEXTS, LABELS, unlabelled=(real or []) + NON_ANSWERS)
        assert np.allclose(mixed.predict_proba(queries), clean.predict_proba(queries), atol=1e-6)


def test_non_answers_enter_no_share():
    model, texts = wrap(aggregator="reader").fit(TEXTS, LABELS), coded(12, start=100)[0]
    table = model.predictor_.predict(texts + NON_ANSWERS, scope=True)
    earlier = pd.DataFrame({"prediction": table.labels(model.classes_), "confidence": table.confidence})
    for source in (model, earlier):
        summary = analysis.summarise(source, texts + NON_ANSWERS)
        assert list(summary.shares["count"]) == list(analysis.summarise(model, texts).shares["count"])
        assert summary.rows == 12 and "left out: 19." in str(summary)
