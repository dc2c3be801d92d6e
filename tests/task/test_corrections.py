"""Corrections hold, and labels are read as they were meant or are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tiny import coded, coded_sets, wrap

from batchicl import AutoBatchICL, BatchICLClassifier
from batchicl.app.cli.main import main
from batchicl.task.spelling import check_new_labels

TEXTS, LABELS = coded(9)
FRAME = pd.DataFrame({"a": [1, 0, 1, 0], "b": [0, 1, 1, 0]})
SETS = [["a"], ["b"], ["a", "b"], []]


@pytest.fixture
def model():
    return wrap(aggregator="reader").fit(TEXTS, LABELS)


def labels_of(model):
    return [example.label for example in model.examples_]


@pytest.mark.filterwarnings("error")
def test_adding_an_example_again_relabels_it_in_its_place(model):
    model.add_examples([f" {TEXTS[0]}\n", "new"], ["login", "billing"])
    assert model.examples_ == list(zip([*TEXTS, "new"], ["login", *LABELS[1:], "billing"], strict=True))
    assert model.predict(TEXTS[:1]) == ["login"]
    fresh = wrap(aggregator="reader").fit(*zip(*model.examples_, strict=True))
    assert_array_equal(model.predict_proba(["hm"]).round(4), fresh.predict_proba(["hm"]).round(4))


def test_relabelling_works_with_fields_several_labels_and_answers():
    model = wrap(aggregator="reader").fit([{"q": "a", "r": "b"}, {"q": "c", "r": "d"}], [["x"], ["y"]])
    assert model.add_examples([("a", "b")], [["y", "x"]]).examples_[0] == ({"q": "a", "r": "b"}, ["x", "y"])
    model = wrap(aggregator="nearest").fit(["a", "b"], [{"n": 1}, {"n": 2}])
    model.add_examples(["a"], [{"n": 3}]).examples_[0].label.clear()
    assert labels_of(model) == [{"n": 3}, {"n": 2}]


@pytest.mark.parametrize("label", ["Billing", "billing ", "biling", "billnig", "bill-ing", "billing."])
def test_a_near_miss_is_refused_with_its_match_unless_it_is_meant(model, label):
    for call in (
        lambda **more: model.add_examples(["x"], [label], **more),
        lambda **more: model.fit(TEXTS, LABELS, descriptions={label: "Money."}, **more),
    ):
        model.fit(TEXTS, LABELS)
        with pytest.raises(ValueError, match=r"is not a class, but 'billing' is.*new_classes="):
            call()
        assert len(model.examples_) == 9
        if label == label.strip():  # or both would have one wording
            assert label in call(new_classes=[label]).classes_


@pytest.mark.parametrize(
    ("label", "known", "is_slip"),
    [
        ("Card arival", "card_arrival", True),
        ("declned card paymnt", "declined card payment", True),
        ("tier 2", "tier 1", False),
        ("plan b", "plan a", False),
        ("unhappy", "happy", False),
        ("unblock my debit card", "block my debit card", False),
        ("cat", "car", False),
        ("negative", "positive", False),
    ],
)
def test_what_counts_as_a_slip(label, known, is_slip):
    try:
        check_new_labels([label], [known], (), "The label")
    except ValueError:
        assert is_slip
    else:
        assert not is_slip


def test_a_correction_matches_in_python_and_the_command_however_it_was_typed(model_folder, tmp_path):
    typed = "password\N{NO-BREAK SPACE}reset\r\nnow\n"
    model = AutoBatchICL.from_pretrained(model_folder).fit(TEXTS, LABELS).add_examples([typed], ["shipping"])
    assert model.predict_proba([typed, "password reset\nnow"])[:, 2].min() >= 0.99
    model.save_pretrained(tmp_path)
    pd.DataFrame({"text": [typed]}).to_csv(tmp_path / "in.csv", index=False)
    assert main(["predict", f"--model={tmp_path}", f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.csv"]) == 0
    (row,) = pd.read_csv(tmp_path / "out.csv").itertuples()
    assert row.prediction == "shipping" and row.confidence >= 0.99


def test_python_merges_spellings_as_the_commands_do(model):
    with pytest.warns(UserWarning, match="reading the label 'Yes' as 'yes'"):
        assert labels_of(model.fit(TEXTS[:4], ["Yes", "yes", "no", "yes"])) == ["yes", "yes", "no", "yes"]
    assert labels_of(model.fit(TEXTS[:3], ["Yes", "yes", "no"], label_names={"Yes": "aye"})) == ["Yes", "Yes", "no"]
    assert len(BatchICLClassifier(model, new_classes=["A"]).fit(TEXTS[:3], ["A", "a", "b"]).classes_) == 3
    assert list(model.fit(TEXTS[:3], ["A", "a", "b"], new_classes=["A"]).classes_) == ["A", "a", "b"]


@pytest.mark.parametrize(("yes", "no"), [("yes", "No"), ("1", "0"), (True, False), ("x", None), (1.0, np.nan)])
def test_label_columns_are_read_as_the_command_reads_them(model, yes, no):
    assert labels_of(model.fit(TEXTS[:4], FRAME.map(lambda cell: yes if cell else no))) == SETS


@pytest.mark.parametrize(
    ("table", "cell"),
    [
        (FRAME.assign(b=[0, 1, 2, 0]), "Row 2 of labels has '2' in the column 'b'"),
        (FRAME.assign(id=[7, 8, 9, 10]), "Row 0 of labels has '7' in the column 'id'"),
        (FRAME.assign(a=[1, 0.5, 1, 0]), "Row 1 of labels has '0.5' in the column 'a'"),
        (FRAME.assign(a=["yes", "no", "maybe", "no"]), "Row 2 of labels has 'maybe'"),
        (2 * FRAME.to_numpy() - 1, "Row 0 of labels has '-1' in the column 1"),
        ([[1, 0], [0, 2], [1, 1], [0, 0]], "Row 1 of labels has '2'"),
        ([[1, 0], [0, 1], [2, 0], [0, 1]], "Row 2 of labels has '2'"),
        (np.array([["yes", "no"], ["no", "yes"], ["maybe", "no"], ["no", "yes"]]), "Row 2 of labels has 'maybe'"),
    ],
)
def test_a_stray_value_is_refused_by_its_cell(model, table, cell):
    with pytest.raises(ValueError, match=cell):
        model.fit(TEXTS[:4], table)


def test_lists_of_labels_that_could_be_flags_stay_lists(model):
    lists = [["x", "y"], ["y", "z"], ["n", "x"], ["x", "y"]]
    assert labels_of(model.fit(TEXTS[:4], lists).add_examples(["new"], [["n", "x"]])) == [*lists, ["n", "x"]]


def test_a_correction_without_the_examples_footer_relabels_too(model):
    model.fit([f"{text}\nSent by the shop" for text in TEXTS], LABELS).add_examples(TEXTS[:1], ["login"])
    assert labels_of(model) == ["login", *LABELS[1:]]


def test_further_rows_of_flags_need_a_column_for_each_label(model):
    model.fit(TEXTS[:4], FRAME)
    for labels, message in (
        ([[0, 0, 1]], "3 columns, and the model 2"),
        (pd.DataFrame({"a": [1], "c": [0]}), "for 'b'"),
    ):
        with pytest.raises(ValueError, match=message):
            model.add_examples(["x"], labels)
    assert labels_of(model.add_examples(["x"], pd.DataFrame({"c": ["yes"], "b": [1], "a": [0]})))[-1] == ["b", "c"]


@pytest.mark.filterwarnings("ignore:.*sing the wording")
@pytest.mark.slow
def test_a_save_lends_its_wording_only_to_its_own_task(model_folder, tmp_path):
    model, names = AutoBatchICL.from_pretrained(model_folder), {0: "awful", 1: "fair", 2: "superb"}
    model.fit(TEXTS, [0, 1, 2] * 3, instruction="Rate it.", label_names=names).save_pretrained(tmp_path)

    def prompt(labels, **options):
        return AutoBatchICL.from_pretrained(tmp_path).fit(TEXTS[:6], labels, **options).prompts("x")["zero_shot"]

    assert prompt([0, 1, 2] * 2).startswith("Rate it. Options: awful, fair, superb.")
    assert prompt([0, 1] * 3).startswith("Classify the text. Options: 0, 1.")
    assert prompt([0, 1, 2, 3, 0, 1]).startswith("Classify the text. Options: 0, 1, 2, 3.")
    assert prompt([0, 1, 2] * 2, instruction="Is it spam?").startswith("Is it spam? Options: 0, 1, 2.")
    assert prompt([0, 1, 2] * 2, template="{text} = {label}").startswith("Classify the text. Options: 0, 1, 2.")
    model.fit(*coded_sets(8)).save_pretrained(tmp_path)
    assert AutoBatchICL.from_pretrained(tmp_path).fit(TEXTS, LABELS).predict(TEXTS[:1]).tolist() == LABELS[:1]


def test_a_save_with_other_fields_takes_a_plain_file_of_examples(model_folder, tmp_path):
    pairs = [{"question": text, "reply": text[::-1]} for text in TEXTS]
    AutoBatchICL.from_pretrained(model_folder).fit(pairs, [0, 1, 2] * 3).save_pretrained(tmp_path)
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv(path := tmp_path / "in.csv", index=False)
    assert (
        main(
            ["predict", f"--model={tmp_path}", f"--examples={path}", f"--input={path}", f"--output={tmp_path}/out.csv"]
        )
        == 0
    )
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == LABELS
