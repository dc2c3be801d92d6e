"""`model.score` and `analysis.compare`, mostly on models whose answers are dictated."""

import json

import numpy as np
import pandas as pd
import pytest
from scripted import CLASSES, scripted
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from tiny import coded_sets, tagged, wrap

from batchicl import analysis
from batchicl.prediction.gold import as_items
from batchicl.task.task import Task

TEXTS = [f"ticket {number}" for number in range(30)]
LABELS = list(CLASSES) * 10
TRUTH = dict(zip(TEXTS, LABELS, strict=True))
# The old model is wrong on two tickets. The new one mends one, is otherwise wrong on the other, and loses 8 of login's.
OLD = TRUTH | {"ticket 0": "login", "ticket 2": "login"}
NEW = TRUTH | {"ticket 2": "billing"} | dict.fromkeys(TEXTS[1:24:3], "shipping")


def both():
    return {"v1": scripted(OLD), "v2": scripted(NEW)}


def test_a_comparison_has_the_scores_the_classes_and_the_changed_rows():
    report = analysis.compare(both(), pd.Series(TEXTS, index=range(100, 130)), LABELS)
    old, new = report.models.values()
    assert (old.score.value, new.score.value) == (28 / 30, 21 / 30) and scripted(NEW).score(TEXTS, LABELS) == 21 / 30
    assert new.difference.value == pytest.approx(-7 / 30) and new.is_clearly_worse and not old.is_clearly_worse
    assert [(each.label, each.right, each.given) for each in new.worse_classes] == [("login", 2, 2)]
    assert [row.place for row in report.changed_rows("v2", "better")] == ["index 100"]
    assert [row.text for row in report.changed_rows("v2", "different")] == ["ticket 2"]
    assert "v2 is clearly worse than v1. Of 30 rows, it does better on 1 and worse on 8." in str(report)
    assert analysis.compare(both(), TEXTS[::-1], LABELS[::-1]).models == report.models


def test_what_any_model_learned_from_is_left_out_for_all():
    old = scripted(OLD, examples=["<p>Ticket <b>0</b></p>", "b", "c"], off_topic=["ticket 1"])
    new = scripted(NEW, examples=["TICKET  2", "b", "c"])
    new.predictor_.trained_rows = scripted({}, examples=["ticket 3", "b", "c"]).known_rows()
    texts = [*TEXTS, "<div>ticket <i>3</i></div>", "unlabelled", " "]
    report = analysis.compare({"v1": old, "v2": new}, texts, [*LABELS, "billing", np.nan, "login"])
    assert [row.text for row in report.rows] == TEXTS[4:] and report.left_out == {"learned": 5, "blank": 2}
    assert report.models["v1"].score.value == 1 and "Scoring 26 of 33 rows" in str(report)
    with pytest.warns(UserWarning, match="2 that a model learned from"):
        assert old.score(TEXTS, LABELS) == 27 / 28
    with pytest.raises(ValueError, match="No row is left to score: there are 2 that a model learned from"):
        old.score(TEXTS[:2], LABELS[:2])


@pytest.mark.parametrize(
    ("classes", "gold"),
    [
        ((1, 2), ["1", "2.0"]),
        (("1", "2"), [1.0, np.int64(2)]),
        ((False, True), [0, "TRUE"]),
        (("card_lost", "Login"), ["Card lost", " login."]),
        (("US", "us"), ["US", "us"]),
    ],
)
def test_a_label_counts_however_it_is_spelled(classes, gold):
    model = scripted(dict(zip("xy", classes, strict=True)), classes)
    assert (model.score(["x", "y"], gold), model.score(["y", "x"], gold)) == (1, 0)


def test_a_label_without_a_class_and_a_text_that_cannot_be_read_count_as_mistakes():
    old = scripted({text: label.upper() for text, label in TRUTH.items()}, ("BILLING", "LOGIN"))
    report = analysis.compare({"v1": old, "v2": scripted(TRUTH)}, [*TEXTS, "long " * 10**6], [*LABELS, "billing"])
    assert [model.score.value for model in report.models.values()] == [20 / 31, 30 / 31]
    assert "no class in v1 for 'shipping', which counts against it on 10" in str(report)
    assert "no answer from v2 for 1 of the rows, which counts against it (index 30)" in str(report)


def test_copies_count_in_the_score_but_do_not_narrow_the_interval():
    once = analysis.compare(both(), TEXTS, LABELS).models["v2"]
    report = analysis.compare(both(), TEXTS * 9, LABELS * 9)
    assert report.models["v2"].difference == pytest.approx(once.difference) and "30 distinct texts" in str(report)
    assert scripted(OLD).score(["ticket 0"] * 3 + ["ticket 1"], ["billing"] * 3 + ["login"]) == 1 / 4


def test_a_model_may_read_more_fields_than_the_other():
    wide = scripted(NEW, examples=[{"subject": name, "text": "hi"} for name in "abc"])
    rows = pd.DataFrame({"text": TEXTS, "subject": TEXTS[3:] + TEXTS[:3]})
    report = analysis.compare({"v1": scripted(OLD), "v2": wide}, rows, LABELS)
    expected = [28 / 30, (wide.predict(rows) == LABELS).mean()]
    assert [model.score.value for model in report.models.values()] == expected


def test_a_calibrated_model_is_scored_on_all_rows_and_on_those_that_it_answers():
    model = scripted(OLD)
    model.calibrate([f"sample {number}" for number in range(40)], ["billing"] * 40, precision=0.8)
    report = analysis.compare(model, [*TEXTS, "what?", "sample 0"], [*LABELS, "login", "billing"])
    (scores,) = report.models.values()
    assert scores.score.value == 29 / 32 and scores.answering.precision.value == 29 / 31
    assert "answers 31 of the 32 rows" in str(report) and "calibrated on 1 of the rows" in str(report)

    calibration = model.predictor_.calibration
    model.set_calibration(type(calibration)(0.8))
    assert "must be calibrated again" in str(analysis.compare(model, TEXTS, LABELS))


def test_several_labels_get_micro_f1():
    texts, labels = coded_sets(24)
    answers = labels[3:] + labels[:3]
    model = scripted(dict(zip(texts, answers, strict=True)), several=True)
    truth, given = (MultiLabelBinarizer(classes=CLASSES).fit_transform(each) for each in (labels, answers))
    expected = pytest.approx(f1_score(truth, given, average="micro"))
    assert model.score(texts, labels) == expected and model.score(texts, truth) == expected
    classes = analysis.compare(model, texts, labels).models["the model"].classes
    assert [each.score.value for each in classes] == pytest.approx(f1_score(truth, given, average=None))


def test_spans_get_f1_and_generation_exact_match(lm):
    model = wrap(lm, "auto").fit(*tagged(8))
    texts, spans = tagged(6, start=50)
    spans[0] = []
    given, wanted = (
        {(row, span["start"], span["end"], span["label"]) for row, own in enumerate(each) for span in own}
        for each in (model.extract(texts), spans)
    )
    assert 0 < model.score(texts, spans) == 2 * len(given & wanted) / (len(given) + len(wanted)) < 1
    assert "city: " in str(analysis.compare(model, texts, spans))

    model = wrap(lm, "auto").fit(["hot", "early"], ["cold", "late"], kind="generation")
    (answer,) = model.generate(["heavy"])
    assert model.score(["heavy", "wet"], [f" {answer}", "dry"]) == 0.5


def test_json_answers_match_whatever_the_order_of_their_keys():
    task = Task.parse(["a", "b"], [{"item": "tea", "count": 1}, {"item": "jam", "count": 2}])
    items = [
        as_items(each, task, None) for each in ({"item": "x", "count": 2}, '{"count":2.0,"item":"x"}', {"count": 2})
    ]
    assert items[0] == items[1] != items[2]


@pytest.mark.parametrize(
    ("models", "labels", "message"),
    [
        ({}, LABELS, "at least one model"),
        ({"v1": "folder"}, LABELS, "must be a loaded model"),
        ({"v1": scripted({}), "v2": scripted({}, several=True)}, LABELS, "one kind of task"),
        (scripted({}), LABELS[1:], "lengths must be equal"),
        (scripted({}), ["yes"] * 30, "None of the labels"),
        (scripted({}), [*LABELS[1:], {}], r"labels\[29\] is a dict"),
        (scripted({}, several=True), [[]] * 30, "no F1"),
    ],
)
def test_bad_input_is_refused(models, labels, message):
    with pytest.raises(ValueError, match=message):
        analysis.compare(models, TEXTS, labels)


def test_reports_hold_the_figures_and_keep_text_as_text(tmp_path):
    text = "=1+1 <script>x()\x1b"
    report = analysis.compare({"<i>v1": scripted({}), "v2": scripted({text: "login"})}, [text, "b"], ["login"] * 2)
    for name in ("r.html", "r.json", "r.csv", "r.xlsx"):
        report.save(tmp_path / name)
    page = (tmp_path / "r.html").read_text()
    assert "&lt;i&gt;v1" in page and "<script" not in page and "<i>" not in page and "\x1b" not in str(report)
    saved = json.loads((tmp_path / "r.json").read_text())["models"]["v2"]
    assert saved["difference"] == report.models["v2"].difference._asdict() and saved["is_clearly_worse"] is False
    sheet = pd.read_csv(tmp_path / "r.csv", keep_default_na=False)
    assert sheet.text[0].startswith("'=") and list(sheet["change in v2"]) == ["better", ""]
    assert list(pd.read_excel(tmp_path / "r.xlsx")["v2 is right"]) == [True, False]
    with pytest.raises(ValueError, match="Cannot write"):
        report.save(tmp_path / "r.pdf")


def test_the_page_fits_a_phone(browser, tmp_path):
    analysis.compare({"models/" + "long" * 9: scripted(OLD), "v2": scripted(NEW)}, TEXTS, LABELS).save(
        tmp_path / "r.html"
    )
    page = browser.new_page(viewport={"width": 360, "height": 740})
    page.goto((tmp_path / "r.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360 and page.locator("li").count() == 10
    page.close()
