"""Label columns that form a tree give one path, with an answer and a confidence at each level."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import coded, words

from batchicl import AutoBatchICL
from batchicl.app.answering.batches import BatchPredictor
from batchicl.app.cli.main import main
from batchicl.data.examples import ColumnChoice, read_examples
from batchicl.data.reading import read_table
from batchicl.prediction.levels import answers_by_level
from batchicl.prediction.predictions import Predictions
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task

TREE = ["cards,lost", "cards,other", "cards,lost", "transfers,failed", "transfers,other", "transfers,late"]
PATHS = [row.replace(",", " > ") for row in TREE]
UNCLEAR = ["a,p", "b,p", "a,q", "b,q", "a,r"]
TEAM_OF = {"billing": "orders", "shipping": "orders", "login": "accounts"}


@pytest.fixture
def read(tmp_path):
    def read(titles, rows, named=None, separator=None):
        lines = [f"text,{titles}", *(f"Text {number},{row}" for number, row in enumerate(rows))]
        (tmp_path / "a.csv").write_text("\n".join(lines))
        choice = ColumnChoice(None, named or titles.split(","), separator)
        return read_examples(read_table(tmp_path / "a.csv", ["text"]), TaskSpec(), choice)

    return read


def tickets(count, start=0):
    texts, reasons = coded(count, start)
    return pd.DataFrame({"text": texts, "team": list(map(TEAM_OF.get, reasons)), "reason": reasons})


@pytest.mark.parametrize("named", [["team", "reason"], ["reason", "team"], ["Team>reason"]])
def test_columns_that_form_a_tree_become_paths(read, named):
    with warnings.catch_warnings(action="error"):
        task = read("team,reason", [*TREE, ","], named)
    assert (task.labels, task.spec.levels, len(task.unlabelled)) == (PATHS, ["team", "reason"], 1)


def test_a_data_frame_is_read_as_a_file_is(read):
    rows = [*TREE, "Cards ,pin", "cards,", "other,other", "transfers,over > 500"]
    frame = pd.DataFrame([row.split(",") for row in rows], columns=["team", "reason"]).replace("", None)
    with pytest.warns(UserWarning, match="'Cards' as 'cards'|examples of 'cards' have no 'reason'") as said:
        from_file = read("team,reason", rows)
        from_frame = Task.parse(from_file.texts, frame)
    assert any("no 'reason'" in str(warning.message) for warning in said)
    expected = [*PATHS, "cards > pin", "cards", "other > other", "transfers > over > 500"]
    assert from_file.labels == from_frame.labels == expected
    codes = pd.DataFrame({"a": [7, 7, 8, 9], "b": [71, 72, 81, np.nan]})
    assert Task.parse(list("wxyz"), codes).labels == ["7 > 71", "7 > 72", "8 > 81", "9"]


@pytest.mark.parametrize(
    ("titles", "rows"),
    [
        ("first,second", ["a,b", "a,c", "b,", "c,a"]),
        ("topic,urgency", ["a,high", "a,low", "b,high", "b,low"]),
        ("a,b", ["1,0", "1,1", "0,1"]),
        ("label_1,label_2", ["a,p", "a,q", "b,"]),
    ],
)
def test_columns_of_several_labels_stay_so(read, titles, rows):
    task = read(titles, rows)
    assert task.kind.multilabel and not task.spec.levels


def test_doubtful_columns_are_asked_about(read):
    with pytest.raises(ValueError, match=r"--label-column 'team > reason'.*--label-separator"):
        read("team,reason", UNCLEAR)
    assert len(read("team,reason", UNCLEAR, ["team > reason"]).classes) == 5
    assert read("team,reason", UNCLEAR, separator=";").kind.multilabel
    with pytest.warns(UserWarning, match="If they are levels"):
        assert read("label_1,label_2", TREE).kind.multilabel
    assert read("level 1,level 2", TREE).labels == PATHS

    frame = pd.DataFrame([row.split(",") for row in UNCLEAR], columns=["team", "reason"])
    with pytest.raises(ValueError, match="kind='classification'"):
        Task.parse(UNCLEAR, frame)
    assert len(Task.parse(UNCLEAR, frame, TaskSpec("classification")).classes) == 5


@pytest.mark.parametrize(("row", "message"), [(",lost", "nothing under 'team'"), ("a > b,pin", "separates the levels")])
def test_a_row_that_is_no_path_is_named(read, row, message):
    with pytest.raises(ValueError, match=f"Row 8 .*{message}"):
        read("team,reason", [*TREE, row])


def test_each_level_sums_the_classes_below_its_answer():
    task = Task.parse(list("wxyz"), ["a", "a > p > u", "a > p > v", "b > p > u"], TaskSpec(levels=["x", "y", "z"]))
    probabilities = np.array([[0.1, 0.4, 0.3, 0.2], [0.7, 0.1, 0.1, 0.1], [0.1, 0.25, 0.25, 0.4], [np.nan] * 4])
    table = Predictions(probabilities, scope=np.array([1, 0.9, 1, np.nan]))
    levels = list(answers_by_level(task, table, min_confidence=0.6))
    assert [each.names.tolist() for each in levels] == [["a", "a", None, None], ["p", None, None, None], [None] * 4]
    assert_allclose([each.confidence[:3] for each in levels], [[0.8, 0.81, 0.4], [0.7, 0.63, 0.4], [0.4, 0.63, 0.4]])


def test_python_the_commands_and_batches_agree(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = tickets(9)
    real = pd.concat([tickets(45, 100), pd.DataFrame({"text": [words(f"noise {n}", 3) for n in range(15)]})])
    queries = pd.DataFrame({"text": ["invoice parcel", "charged courier", "password reset", "zzz"]})
    examples[:6].to_csv("examples.csv", index=False)
    examples[6:][["reason", "text", "team"]].to_csv("more.csv", index=False)
    real.to_csv("real.csv", index=False)
    queries.to_csv("in.csv", index=False)
    first = [f"--model={model_folder}", "--dtype=float32", "--label-column=team", "--label-column=reason"]
    assert main(["fit", *first, "--examples=examples.csv", "--save=v1"]) == 0
    assert main(["fit", "--model=v1", "--examples=more.csv", "--add", "--save=v2"]) == 0

    def check(expected, *flags):
        assert main(["predict", "--model=v2", "--input=in.csv", "--output=out.parquet", *flags]) == 0
        written = pd.read_parquet("out.parquet")[expected.columns]
        pd.testing.assert_frame_equal(written.fillna(""), expected.fillna(""), check_dtype=False, atol=2e-4)

    levels = ["team", "reason"]
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(examples.text[:6], examples[levels][:6])
    whole = model.add_examples(examples.text[6:], examples[levels[::-1]][6:]).predict_levels(queries.text)
    assert (whole.team_prediction + " > " + whole.reason_prediction).tolist() == model.predict(queries.text).tolist()
    assert_allclose(BatchPredictor("v2")(queries).team_confidence, whole.team_confidence, atol=2e-4)

    between = (whole.team_confidence[0] + whole.reason_confidence[0]) / 2
    partly = model.predict_levels(queries.text, min_confidence=between)
    assert (partly.team_prediction[0], partly.reason_prediction[0]) == ("orders", None)
    check(partly, f"--min-confidence={between}")

    model.calibrate(real.text, real[levels], 0.8)
    guaranteed = model.predict_levels(queries.text, abstain=True)
    assert guaranteed.team_prediction.isna().any()
    check(guaranteed, "--calibration=real.csv", "--precision=0.8")
    with pytest.raises(ValueError, match="lacks a lower level"):
        model.calibrate(real.text, real[levels].assign(reason=None), 0.8)
