"""The output of `predict` is read rightly."""

from pathlib import Path

import pandas as pd
import pytest
from checking import answer, fill_in, given_to_estimator, open_checks, run
from tiny import coded

from batchicl.app.cli.main import main

TEXTS = coded(30)[0]
STUDENT = str(Path(__file__).parents[2] / "format_4/student")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, **columns):
    table = pd.DataFrame({"text": TEXTS} | columns, dtype=object)
    if name.endswith(".csv"):
        table.to_csv(name, index=False)
    else:
        table.to_json(name, orient="records", lines=True)


def answers_of(*words):
    return given_to_estimator(*words)[0]


def test_the_newest_answers_count_unless_a_flag_names_others():
    write("old.csv", prediction="stale")
    run("predict", "--model", STUDENT, "--input", "old.csv", "--output", "out.csv")
    out = pd.read_csv("out.csv")
    answers, checks = given_to_estimator("out.csv")
    assert answers.to_numpy().tolist() == out[["prediction_2", "confidence"]].to_numpy().tolist()
    assert "the newest, 'prediction_2'" in checks.notes[0]
    assert answers_of("out.csv", "--prediction-column=prediction").to_dict("list") == {"prediction": ["stale"] * 30}
    assert answers_of("old.csv", "out.csv")["prediction"].tolist() == ["stale"] * 30 + out["prediction_2"].tolist()


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        (
            {"prediction": "a", "confidence": 0.1, "prediction_2": "b", "confidence_2": 0.2, "in_scope": 0.3},
            {"prediction": "b", "confidence": 0.2, "in_scope": 0.3},
        ),
        (
            {"prediction": "a", "confidence": 0.1, "in_scope": 0.3, "prediction_2": "b", "confidence_2": 0.2},
            {"prediction": "b", "confidence": 0.2},
        ),
        ({"confidence": 5, "prediction": "a", "confidence_2": 0.2}, {"prediction": "a", "confidence": 0.2}),
        (
            {"prediction": "a", "prediction_2": "b", "confidence": 0.1, "confidence_2": 0.2},
            {"prediction": "b", "confidence": 0.2},
        ),
    ],
)
def test_the_confidence_and_the_scope_are_those_of_the_same_run(columns, wanted):
    write("out.csv", **columns)
    assert answers_of("out.csv").iloc[0].to_dict() == wanted


def test_it_asks_where_the_newest_cannot_be_told_and_names_a_file_without_answers(capsys):
    write("out.csv", prediction_2="a", prediction="b")
    assert main(["summarise", "out.csv"]) == 2 and "--prediction-column" in capsys.readouterr().err
    write("out.csv", prediction="a"), write("in.csv")
    assert main(["summarise", "out.csv", "in.csv"]) == 2 and "in.csv has no column" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["[1, 2]", "[]", None], [[1, 2], [], None]),
        (['["a"]', "[true]", "[]"], [["a"], ["True"], []]),
        (["[urgent]", "'=x", " "], ["[urgent]", "=x", None]),
    ],
)
def test_lists_are_parsed_and_unanswered_rows_stay_none(cells, wanted):
    write("out.csv", prediction=cells * 10)
    assert answers_of("out.csv")["prediction"].tolist() == wanted * 10


@pytest.mark.parametrize(
    ("name", "predictions", "typed"),
    [
        ("out.jsonl", [1, 2], ["1", "2.0"]),
        ("out.csv", ["1.0", "2.0"], ["1", "2"]),
        ("out.jsonl", [True, False], ["TRUE", "FALSCH"]),
        ("out.csv", ["True", "False"], ["1", "false"]),
        ("out.jsonl", [[1, 2], [2]], ["[1, 2]", "[2]"]),
    ],
)
def test_typed_labels_match_numbers_and_booleans(name, predictions, typed):
    write(name, prediction=predictions * 15)
    run("suggest", name, "--check", "--output=c.csv")
    fill_in("c.csv", dict(zip(TEXTS, typed * 15, strict=True)))
    _, checks = given_to_estimator(name, "--checked", "c.csv")
    assert len(checks.labels) == 16 and not checks.notes
    assert checks.labels == {row: predictions[row % 2] for row in checks.labels}


def test_the_page_opens_with_the_classes_and_the_kind_of_the_answers():
    write("out.csv", prediction=["[1, 2]", "[3]", "[]"] * 10)
    session = open_checks("out.csv", "--output=c.jsonl")
    assert (session.classes.names, session.kind.name) == (["1", "2", "3"], "multi_label")
    answer(session, 12, dict(zip(TEXTS, [["1", "2"], ["3"], None] * 10, strict=True)))
    answers, checks = given_to_estimator("out.csv", "--checked", "c.jsonl")
    assert checks.labels == {row: answers["prediction"][row] for row in checks.labels} and len(checks.labels) == 12


def test_answers_that_a_person_retyped_in_another_case_are_the_same_class():
    write("out.csv", prediction=["Login ", "login."] + ["login", "billing"] * 14)
    with pytest.warns(UserWarning, match="reading the label"):
        assert answers_of("out.csv")["prediction"].value_counts().to_dict() == {"login": 16, "billing": 14}
