"""A person's labels outrank a teacher's: on the page, in reports and summaries, on the server, and in explanations."""

import json
import shlex
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from page import open_session, records
from playwright.sync_api import expect
from tfidf import TfidfPredictor
from tiny import CODES, coded, coded_sets, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.app.cli.main import build_parser, main
from batchicl.app.labelling import selection
from batchicl.app.labelling.disagreements import Disagreement, find_disagreements
from batchicl.app.labelling.learning import BackgroundLearner
from batchicl.app.labelling.next_step import choose_next_step
from batchicl.app.labelling.screen import list_answers
from batchicl.app.serving.corrections import Corrections
from batchicl.app.serving.corrections_file import CorrectionsFile
from batchicl.prediction.model import Model
from batchicl.task.origins import Origin
from batchicl.task.task import Task, text_key

OWN = 24
TAUGHT = Origin("<b>sage</b>", 0.5)
# The teacher is wrong about these examples.
WRONG = [30, 41, 52]


def distinct(texts):
    """Lengthen the texts, so that none is a near copy of another."""
    return [f"{words(f'row {row}', 3)} {text}" for row, text in enumerate(texts)]


@cache
def taught_task(multilabel=False):
    """Return a task with 24 examples of a person and 36 of a teacher, and the true labels."""
    texts, truth = (coded_sets if multilabel else coded)(60)
    labels = list(truth)
    for row in WRONG:
        others = [name for name in CODES if name not in truth[row]]
        labels[row] = others if multilabel else others[0]
    return Task.parse(distinct(texts), labels).with_origins([Origin()] * OWN + [TAUGHT] * 36), truth


@cache
def taught_model(multilabel=False):
    return wrap(aggregator="reader").fit_task(taught_task(multilabel)[0])


def file_texts(task):
    return [text for (text,) in task.texts[OWN:]] + [f"new {text}" for text in coded(20, 500)[0]]


def disputes(task, truth):
    def listed(label):
        return sorted(label) if task.kind.multilabel else [label]

    return [
        Disagreement(row, task.texts[row], TAUGHT.source, listed(task.labels[row]), listed(truth[row]), 0.9)
        for row in WRONG
    ]


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_teachers_mistakes_are_the_strongest_disagreements_in_any_order(multilabel):
    task, _ = taught_task(multilabel)
    found = find_disagreements(taught_model(multilabel).predictor_)
    assert sorted(each.example for each in found[:3]) == WRONG
    assert all(each.example >= OWN and each.teacher_labels != each.model_labels for each in found)
    backwards = wrap(aggregator="reader").fit_task(task.take(range(len(task))[::-1]))
    assert [each[1:] for each in find_disagreements(backwards.predictor_)] == [each[1:] for each in found]


def test_quality_judges_only_a_persons_labels_and_counts_the_disagreements(tmp_path):
    report = analysis.quality(taught_model())
    assert report.rows == OWN and report.left_out == {"taught": 36}
    assert [(row["examples"], row["recall_rows"]) for row in report.classes] == [(8, 8)] * 3
    assert not report.suspects and not report.confusions
    assert f"disagrees with {len(report.disagreements)} of the teacher's 36 labels" in str(report)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["disagreements"][0]["teacher"] == TAUGHT.source


def test_a_spreadsheets_answers_replace_the_labels_of_a_real_lesson(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task, truth = taught_task()
    texts = [text for (text,) in task.texts]
    said = dict(zip(texts, task.labels, strict=True))
    model = AutoBatchICL.from_pretrained(model_folder).fit(texts[:OWN], truth[:OWN])
    model.learn_from(lambda asked: list(map(said.get, asked)), texts[OWN:], budget=200).save_pretrained("v2")
    mistakes = {texts[row]: truth[row] for row in WRONG if (texts[row],) in model.predictor_.task.texts}
    pd.DataFrame({"text": [text.upper() for text in texts[OWN:]]}).to_csv("in.csv", index=False)
    assert mistakes and main(["quality", "--model=v2"]) == 0
    assert "Next: batchicl label YOUR_FILE --model v2" in capsys.readouterr().out

    suggest = ["suggest", "in.csv", "--model=v2", "--output=labels.csv", "--disagreements", f"--count={len(mistakes)}"]
    assert main(suggest) == 0
    sheet = pd.read_csv("labels.csv")
    assert set(sheet["text"]) == set(mistakes) and not sheet["random"].any()
    assert sheet["row"].tolist() == [texts.index(text) - OWN + 2 for text in sheet["text"]]
    assert sheet["disagreement"][0].startswith(f"teacher teacher: {said[sheet['text'][0]]}; model: ")
    sheet.assign(label=sheet["text"].map(mistakes)).to_csv("labels.csv", index=False)
    assert main(shlex.split(capsys.readouterr().err.split("Next: ")[1])[1:]) == 0
    for before, after in zip(model.examples_, AutoBatchICL.from_pretrained("v2").examples_, strict=True):
        unchanged = before.label, before.source, before.weight
        wanted = (mistakes[before.text], "person", 1.0) if before.text in mistakes else unchanged
        assert (after.label, after.source, after.weight) == wanted
    assert main(["suggest", "in.csv", f"--model={model_folder}", "--output=other.csv", "--disagreements"]) != 0
    assert "needs a --model with a teacher's labels" in capsys.readouterr().err


def test_a_persons_answer_that_no_class_fits_takes_a_teachers_label_away(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task, _ = taught_task()
    AutoBatchICL.from_pretrained(model_folder).fit_task(task).save_pretrained("v2")
    pd.DataFrame({"text": file_texts(task)}).to_csv("in.csv", index=False)
    assert main(["suggest", "in.csv", "--model=v2", "--output=labels.csv", "--disagreements", "--count=2"]) == 0
    sheet = pd.read_csv("labels.csv")
    sheet.assign(label=["login", None], status=[None, "none fits"]).to_csv("labels.csv", index=False)
    assert main(["fit", "--model=v2", "--examples=labels.csv", "--add", "--unlabelled=none", "--save=v3"]) == 0
    after = AutoBatchICL.from_pretrained("v3").predictor_.task
    unfit = (sheet["text"][1],)
    assert unfit in task.texts and unfit not in after.texts and unfit in after.off_topic


def test_the_next_step_is_a_review_until_every_disagreement_was_answered_or_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task, truth = taught_task()
    pd.DataFrame({"text": file_texts(task)}).to_csv("in.csv", index=False)
    report = replace(analysis.quality(taught_model()), disagreements=disputes(task, truth))
    flags = build_parser().parse_args(["fit", "--examples=labels.jsonl", "--save=v2"])
    session = open_session(tmp_path, known=task)
    commands = []
    for row in WRONG:
        session.answer(text_key(task.texts[row]), status="skipped")
        commands.append(choose_next_step(report, "predict", flags).command)
    assert commands[:2] == ["batchicl label in.csv --model v2 --output labels.jsonl"] * 2
    assert commands[2].startswith("batchicl predict")


def test_the_page_learns_from_the_teacher_too_and_lists_rows_that_the_input_lacks(tmp_path):
    task, truth = taught_task()
    pd.DataFrame({"text": file_texts(task)[10:]}).to_csv(tmp_path / "in.csv", index=False)
    session, model = open_session(tmp_path, known=task), wrap(aggregator="reader")
    learner = BackgroundLearner(session, lambda: model, "Route it.", task)
    learner._learn(model)
    assert session.status == "Learned from 24 labels of yours, and 36 of a teacher" and session.guesses
    key = text_key(task.texts[30])
    assert next(row for row in list_answers(session) if row["key"] == key)["place"].startswith("the row that reads")
    session.open(key)
    session.answer(key, truth[30])
    learner._learn(model)
    assert model.predictor_.task.origins == (*task.origins[:30], Origin(), *task.origins[31:])
    assert session.quality["rows"] == OWN and key not in session.disagreements
    session.undo()
    assert key in session.disagreements


def test_merged_classes_no_longer_disagree_and_checks_show_no_answer(tmp_path):
    task, truth = taught_task()
    pd.DataFrame({"text": file_texts(task)}).to_csv(tmp_path / "in.csv", index=False)
    session = open_session(tmp_path, known=task)
    session.take_disagreements(disputes(task, truth))
    session.rename("login", "billing")
    assert [each.example for each in session.disagreements.values()] == [41]

    checking = open_session(tmp_path, known=task, check=True, output=tmp_path / "checks.jsonl")
    checking.take_disagreements(disputes(task, truth))
    checking.open(text_key(task.texts[30]))
    state = checking.state()
    assert not (state["disagreements"] or state["item"]["opinions"] or state["item"]["guess"] or list_answers(checking))


@pytest.mark.slow
@pytest.mark.parametrize("multilabel", [False, True])
def test_disagreements_are_reviewed_one_after_another_in_a_browser(start, multilabel):
    task, truth = taught_task(multilabel)
    texts = [task.texts[row][0] for row in WRONG]
    user = start(texts=file_texts(task), known=task)
    usual = user.text
    user.session.take_disagreements(disputes(task, truth))
    user.click("#disagreements")
    expect(user.page.locator("#answers span")).to_have_text(texts)
    user.press("Enter")
    assert [chip.split(":")[0] for chip in user.sees("#chosen button")] == ["Teacher <b>sage</b>", "Model"]
    user.click("#chosen button:has-text('Model')")
    assert user.text == texts[1]
    user.click("#chosen button:has-text('Teacher')")
    saved = [(row["label"], row["random"]) for row in records(user.folder)]
    assert saved == [(truth[30], False), (task.plain_labels()[41], False)]
    user.press("Control+z")
    assert user.text == texts[1] and len(records(user.folder)) == 1 and len(user.sees("#chosen button")) == 2
    user.press("Escape")
    assert user.text == usual and not user.sees("#chosen button")
    user.click("#disagreements")
    expect(user.page.locator("#answers span")).to_have_text(texts[1:])
    user.page.select_option("#filter", "all")
    expect(user.page.locator("#answers span")).to_have_text(texts[:1])


def test_a_teachers_rows_are_drawn_at_random_like_any_other_but_never_picked():
    task, _ = taught_task()
    texts = [(text,) for text in file_texts(task)]
    model = wrap(aggregator="reader")
    with_teacher, without = (selection.suggest(model, texts, 12, each) for each in (task, task.take(range(OWN))))
    drawn = [row for row, is_random in with_teacher if is_random]
    assert drawn == [row for row, is_random in without if is_random] and min(drawn) < 36
    assert all(row >= 36 for row, is_random in with_teacher if not is_random)


def test_checks_of_taught_rows_count_only_if_chance_drew_them():
    texts, truth = coded(400)
    task = Task.parse(texts[:162], truth[:162]).with_origins([Origin()] * 12 + [TAUGHT] * 150)
    model = Model(TfidfPredictor(task=task))
    texts, truth = texts[12:], truth[12:]
    assert analysis.summarise(model, texts).checks == 0
    # About one random sample in thirty has this many taught rows.
    generator = np.random.default_rng(0)
    drawn = [*generator.permutation(150)[:22], *(150 + generator.permutation(238)[:18])]
    summary = analysis.summarise(model, texts, checked={row: truth[row] for row in drawn})
    assert summary.checks == 40 and summary.accuracy and not summary.notes
    with pytest.raises(ValueError, match="A teacher labelled 40 of the 40 checked rows"):
        analysis.summarise(model, texts, checked={row: truth[row] for row in range(40)})


def test_the_servers_corrections_outrank_a_teacher_also_after_a_restart(tmp_path):
    def serve(saved):
        file = CorrectionsFile(tmp_path / "fixes.jsonl", saved)
        return Corrections(file, Model(TfidfPredictor(task=file.read())))

    task, truth = taught_task()
    texts = [text for (text,) in task.texts]
    live = serve(task)
    live.apply({"texts": [texts[30], texts[31], "new"], "labels": [truth[30], truth[31], "login"]})
    live.apply({"texts": [texts[59]]})
    restarted = serve(task)
    assert restarted.listed() == live.listed() and restarted.listed()[32]["source"] == TAUGHT.source
    assert restarted.task.origins == (*task.origins[:30], Origin(), Origin(), *task.origins[32:59], Origin())
    later = task.with_examples([*texts, "new"], [*truth, "billing"], origins=[*task.origins, TAUGHT])
    assert serve(later).listed()[-1] == {"text": "new", "label": "login", "source": "person"}


def test_explanations_say_which_examples_are_a_teachers():
    model = taught_model()
    (own,), (taught,) = model.predictor_.task.texts[0], model.predictor_.task.texts[31]
    assert analysis.nearest_examples(model, [own, taught], 1)["source"].tolist() == [["person"], [TAUGHT.source]]
    of_own, of_taught = analysis.explain(model, [own, taught], 1)
    assert "teacher" not in str(of_own) and not of_own.words
    assert "says the teacher '<b>sage</b>'" in str(of_taught) and of_taught.words
    ranking = analysis.mislabelled_examples(model)
    assert ((ranking["source"] == "person") == (ranking["example"] < OWN)).all()
