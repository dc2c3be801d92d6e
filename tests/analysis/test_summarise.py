"""Shares, changes and topics: from a model with no LM, and then through the commands."""

import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import coded, coded_sets, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.cli import main
from batchicl.data.groups import find_groups
from batchicl.prediction import topics
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.task import Task

CLASSES = ["a", "b", "c"]


class Lookup(Predictor):
    """A text is its row's number."""

    def __init__(self, logits, scope=None, points=None, examples=("x", "y", "z")):
        labels = [CLASSES[at % 3] for at in range(len(examples))]
        super().__init__(Task.parse(examples, labels), passages=False, exact_matches=False)
        self.scores = Scores(logits, scope, None, points)

    def score(self, texts, details=False):
        rows = [int(text.split()[0]) for (text,) in texts]
        return Scores(*(None if part is None else part[rows] for part in self.scores))


def biased_file(rows=600):
    """The model is overconfident, and in the second half takes many of a for b."""
    chance = np.random.default_rng(0)
    truth = chance.choice(3, rows, p=[0.6, 0.36, 0.04])
    by = np.arange(rows) * 2 // rows
    logits = 4 * np.eye(3)[truth] + 1.5 * chance.normal(size=(rows, 3)) + np.outer(by, [0, 3, 0])
    return logits, list(map(str, range(rows))), np.array(CLASSES)[truth], by


def test_intervals_hold_the_truth_and_are_narrower_than_those_of_the_checks_alone():
    logits, texts, truth, by = biased_file()
    model, chance = Model(Lookup(logits)), np.random.default_rng(1)
    shares = np.array([(truth[by == group, None] == CLASSES).mean(0) for group in (0, 1)])
    held, changes, widths, real = [], [], [], []
    for _ in range(60):
        checked = {row: truth[row] for row in chance.choice(600, 100, replace=False).tolist()}
        summary = analysis.summarise(model, texts, by, checked)
        held.append(pd.Series(shares.ravel()).between(summary.shares["low"] - 1e-9, summary.shares["high"] + 1e-9))
        changes.append(pd.Series(shares[1] - shares[0]).between(summary.changes["low"], summary.changes["high"]))
        widths.append((summary.shares["high"] - summary.shares["low"])[0])
        real.append(summary.changes["is_real"].any())
    assert np.mean(held) > 0.85 and np.mean(changes) > 0.85 and np.mean(real) < 0.2
    assert np.mean(widths) < 0.7 * 2 * 1.645 * (0.24 / 50) ** 0.5
    assert abs(analysis.summarise(model, texts, by).changes["change"][1]) > 0.15  # which counting would report


def test_counts_have_no_interval_and_checking_every_row_leaves_no_doubt():
    logits, texts, truth, _ = biased_file()
    model = Model(Lookup(logits))
    counted = analysis.summarise(model, [*texts, ""])
    assert counted.shares["count"].tolist() == np.bincount(logits.argmax(1)).tolist() and counted.rows == 600
    assert counted.shares["low"].isna().all() and "--check" in repr(counted)
    whole = analysis.summarise(model, texts, checked=dict(enumerate(truth)))
    assert_allclose(whole.shares[["low", "share", "high"]].T, [(truth[:, None] == CLASSES).mean(0)] * 3)
    assert whole.accuracy[0] == np.mean(model.predict(texts) == truth) and whole.more_checks == 0


def test_the_checks_that_it_asks_for_halve_the_widest_interval():
    logits, texts, truth, _ = biased_file(3000)
    order = np.random.default_rng(0).permutation(3000).tolist()

    def summarise(checks):
        summary = analysis.summarise(Model(Lookup(logits)), texts, checked={row: truth[row] for row in order[:checks]})
        return summary.more_checks, (summary.shares["high"] - summary.shares["low"]).max()

    more, width = summarise(150)
    assert summarise(150 + more)[1] / width == pytest.approx(0.5, abs=0.08)


def test_rows_that_were_hard_or_learned_from_pass_for_no_sample():
    logits, texts, truth, _ = biased_file()
    hard = np.argsort(np.diff(np.sort(logits)[:, 1:])[:, 0])[:40].tolist()
    with pytest.raises(ValueError, match="far harder than the others"):
        analysis.summarise(Model(Lookup(logits)), texts, checked={row: truth[row] for row in hard})
    checked = {row: truth[row] for row in range(0, 600, 10)}
    with pytest.raises(ValueError, match="has learned from 60 of the checked rows"):
        analysis.summarise(Model(Lookup(logits, examples=texts[::10])), texts, checked=checked)
    partly = analysis.summarise(Model(Lookup(logits, examples=texts[::100])), texts, checked=checked)
    assert partly.accuracy is None and "checks alone" in repr(partly)


def test_earlier_answers_several_labels_and_labels_that_only_checks_have():
    texts, labels = coded_sets(160)
    checked = {row: labels[row] for row in range(0, 160, 3)}
    shares = analysis.summarise([own[:1] for own in labels], texts, checked=checked).shares
    assert ((shares["low"] <= 0.5) & (shares["high"] >= 0.5)).all() and shares["count"].tolist() == [80, 40, 20]
    summary = analysis.summarise(["a", "b"] * 80, texts, checked={0: "A ", 1: "b", 2: None, 3: "new"})
    assert summary.shares["label"].tolist() == ["a", "b", None, "new"]
    with pytest.raises(ValueError, match="checked has the index 160"):
        analysis.summarise(["a", "b"] * 80, texts, checked={160: "a"})


def test_a_new_topic_is_found_and_counted_apart_and_a_usual_file_gives_no_alarm():
    chance = np.random.default_rng(0)
    truth = chance.choice(4, 1400, p=[0.3, 0.3, 0.3, 0.1])
    points = np.eye(4, 40)[truth] + 0.12 * chance.normal(size=(1400, 40))
    scope = (np.where(truth == 3, 0.6, 0.9) + 0.1 * chance.normal(size=1400)).clip(0, 1)
    model = Model(Lookup(3 * points[:, :3], scope, points))
    texts = [f"{row} {'parcel' if label == 3 else 'usual'}" for row, label in enumerate(truth)]
    summary = analysis.summarise(model, texts, by=np.arange(1400) // 700)
    (topic,) = summary.unfamiliar
    assert np.mean(truth[topic.rows] == 3) > 0.95 and topic.size > 0.9 * np.sum(truth == 3)
    assert topic.words[0] == "parcel" and sum(topic.by_group.values()) == topic.size
    assert summary.shares["count"].sum() == 1400 - topic.size
    assert not analysis.summarise(model, [text for text in texts if "usual" in text]).unfamiliar


@pytest.mark.parametrize(
    "cells",
    [
        ["2026-01-13 10:00:00", "2026-03-04T23:59:59.123+02:00"],
        ["13/01/2026", "04/03/2026 9:15 PM"],
        ["1/13/26", "3/4/26"],
        ["3.1.2026", "04.03.26"],
        ["Jan 3, 2026", "4 March 2026 at 5:00"],
        ["Sat, 03 Jan 2026 10:00:00 +0000", "04-Mar-26"],
        ["3. Januar 2026", "2026年3月4日"],
        [20260103, "March 2026"],
        [datetime(2026, 1, 3), np.datetime64("2026-03-04")],
    ],
)
def test_dates_are_read_however_they_are_spelled(cells):
    names, members, _ = find_groups([*cells[::-1], None], "created")
    assert (names, members.tolist()) == (["2026-01", "2026-03", "(blank)"], [1, 0, 2])


def test_weeks_serial_numbers_other_values_and_unclear_dates():
    assert find_groups(["2026-01-04", "2026-01-05"], "x")[0] == ["week of 2025-12-29", "week of 2026-01-05"]
    assert find_groups([46025, 1772618400], "x", "month")[0] == ["2026-01", "2026-03"]
    for cells in (["2026-W01", "2026-W12"], ["Q1 2026", "Q2 2026"], ["1.2.10", "1.3.11"], ["May", "shift 10:00"]):
        assert find_groups(cells, "x")[0] == cells
    assert find_groups(["EU", "us", "eu ", "EU"], "x")[1].tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match="may have the day or the month first"):
        find_groups(["01/02/2026", "01/03/2026"], "x")
    assert find_groups(["01/02/2026", "01/03/2026"], "x", order="dmy")[0] == ["2026-02", "2026-03"]
    with pytest.raises(ValueError, match="day first in '13/01/2026', and the month first"):
        find_groups(["13/01/2026", "01/13/2026"], "x")


@pytest.mark.parametrize("groups", [2, 5])
def test_users_text_stays_text_in_reports(groups, tmp_path):
    labels = ["<script>", "=1+1"] * 50
    by = [f"<b>{row % groups}" for row in range(100)]
    summary = analysis.summarise(labels, list(map(str, range(100))), by, dict(enumerate(labels[:30])))
    for name in ("s.html", "s.csv", "s.xlsx"):
        summary.save(tmp_path / name)
    page = (tmp_path / "s.html").read_text()
    assert "<script>" not in page and "<b>0" not in page and "&lt;script&gt;" in page and "<svg" in page
    assert ",'=1+1," in (tmp_path / "s.csv").read_text()
    assert_allclose(pd.read_excel(tmp_path / "s.xlsx")["high"], summary.shares["high"], atol=1e-4)


@pytest.fixture
def files(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts, labels = coded(90, 100)
    texts, labels = texts + texts[:1] * 30, labels + labels[:1] * 30
    days = [f"{day % 28 + 1} {'Jan' if day % 2 else 'Mar'} 2026" for day in range(120)]
    pd.DataFrame({"created": days, "text": texts}).to_csv("in.csv", index=False)
    AutoBatchICL.from_pretrained(model_folder).fit(*coded(9)).save_pretrained("m")
    return dict(zip(texts, labels, strict=True))


def fill_in(path, label_of, blank=()):
    sheet = pd.read_csv(path)
    sheet["label"] = [None if at in blank else label_of[text] for at, text in enumerate(sheet["text"])]
    sheet.to_csv(path, index=False)


def test_checks_from_a_sheet_correct_a_model_and_its_earlier_output(files, capsys):
    for _ in range(2):
        assert main(["suggest", "in.csv", "--model", "m", "--check", "--count", "15", "--output", "c.csv"]) == 0
    assert set(pd.read_csv("c.csv")["drawn"]) == {"check"} and pd.read_csv("c.csv")["text"].nunique() == 30
    fill_in("c.csv", files)
    flags = ["--checked", "c.csv", "--by", "Created"]
    assert main(["summarise", "in.csv", "--model", "m", *flags, "--report", "s.csv"]) == 0
    first = pd.read_csv("s.csv")
    assert first["group"].tolist() == ["2026-01"] * 3 + ["2026-03"] * 3
    assert_allclose(first["share"], [0.5, 0.25, 0.25] * 2, atol=0.05)

    main(["predict", "--model", "m", "--input", "in.csv", "--output", "out.csv"])
    assert "Answers: billing 60, " in capsys.readouterr().err
    pd.read_csv("out.csv").sort_values("text").to_csv("out.csv", sep=";", decimal=",", index=False)
    script = "import sys; from batchicl.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "summarise", "out.csv", *flags, "--report", "t.csv"], check=True)
    assert_allclose(pd.read_csv("t.csv")["share"], first["share"], atol=0.05)


def test_suggest_puts_a_saved_models_new_topic_first(files, monkeypatch):
    def find(texts, table):
        return topics.Topics(texts, table.points, np.array([("parcel" in text) - 1 for (text,) in texts]), None)

    monkeypatch.setattr(topics, "find_unfamiliar", find)
    assert main(["suggest", "in.csv", "--model", "m", "--output", "picked.csv"]) == 0
    texts = pd.read_csv("picked.csv")["text"]
    assert texts.nunique() == 16 and texts[:6].str.contains("parcel").all()


def test_commands_refuse_what_is_no_random_sample(files, capsys):
    summarise = ["summarise", "in.csv", "--model", "m"]
    assert main(summarise) == 0
    assert "batchicl label in.csv --model m --check" in capsys.readouterr().out
    main(["suggest", "in.csv", "--model", "m", "--output", "picked.csv"])
    fill_in("picked.csv", files)
    main(["suggest", "in.csv", "--check", "--count", "20", "--output", "c.csv"])
    fill_in("c.csv", files, blank=range(2, 15))
    for command, reason in (
        ([*summarise, "--checked", "picked.csv"], "not drawn for checking"),
        ([*summarise, "--checked", "c.csv"], "have no answer"),
        (["suggest", "in.csv", "--check", "--output", "picked.csv"], "kept apart"),
        ([*summarise, "--report", "in.csv"], "would overwrite"),
    ):
        assert main(command) == 2 and reason in capsys.readouterr().err


def test_with_no_labels_every_row_gets_a_topic(monkeypatch):
    monkeypatch.setattr("batchicl.prediction.topics.SAMPLE_ROWS", 45)
    texts, labels = coded(90)
    texts = [" ".join([*text.split(), *text.split()[1:] * 3]) for text in texts]
    found = analysis.summarise(wrap(), [*texts, ""]).unfamiliar
    assert sorted(row for topic in found for row in topic.rows) == list(range(90))
    assert all(len({labels[row] for row in topic.rows}) == 1 for topic in found)
    assert {"invoice", "charged"} in [set(topic.words[:2]) for topic in found]


def test_a_rare_class_is_looked_for_in_the_whole_file(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("batchicl.selection.LM_ROWS", 16)
    monkeypatch.setattr("batchicl.cli.labelling.labels_file.MAX_ROWS", 100)
    texts = [words(f"filler {n}", 3) for n in range(3000)] + coded(9, 50)[0]
    model = AutoBatchICL.from_pretrained(model_folder).fit(*coded(6))
    assert sorted(model.suggest(texts, 3, like="Login")) == [3001, 3004, 3007]
    with pytest.raises(ValueError, match="no class 'theft'"):
        model.suggest(texts, 3, like="theft")
    model.save_pretrained(tmp_path / "m")
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
    flags = ["--model", str(tmp_path / "m"), "--output", str(tmp_path / "l.jsonl"), "--like", "login", "--count", "3"]
    main(["suggest", str(tmp_path / "in.csv"), *flags])
    records = list(map(json.loads, (tmp_path / "l.jsonl").read_text().splitlines()))
    assert sorted((record["row"], record["random"]) for record in records) == [
        (row, False) for row in (3003, 3006, 3009)
    ]
