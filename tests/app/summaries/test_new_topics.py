"""Topics that no class fits, from a model whose points are made up."""

import json
import string
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from tiny import coded

from batchicl import AutoBatchICL, analysis
from batchicl.app.answering.columns import OutputColumns, OutputOptions
from batchicl.app.cli.main import main
from batchicl.app.summaries.topics import new_topics, novelty, topic_sample
from batchicl.app.summaries.topics.branches import Branches, unit_length
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.copies import find_templates, group_near_copies
from batchicl.task.task import Task
from batchicl.utils.hashing import text_digest

WIDTH = 40
# A kind of text has a centre, given as lengths along some axes, and the log-odds of its scope. The classes lie on the
# first three axes.
KINDS = {
    "a": ({0: 1}, 5),
    "b": ({1: 1}, 5),
    "c": ({2: 1}, 5),
    "foreign": ({3: 2}, -1),
    "foreign-east": ({3: 2, 8: 1}, -1),
    "foreign-west": ({3: 2, 8: -1}, -1),
    "alien": ({4: 2}, -1),
    "subtle": ({0: 0.8, 5: 0.7}, 4.3),
    "familiar": ({0: 1.3, 6: 0.8}, 7),
}


class MadeUp(Predictor):
    """A text starts with its kind, and the rest of it seeds its noise."""

    def __init__(self, unlabelled=None):
        task = Task.parse(["a x", "b x", "c x"], ["a", "b", "c"]).with_domain(unlabelled=unlabelled)
        super().__init__(task, passages=False, exact_matches=False)

    def score(self, texts, details=False):
        points, odds = np.zeros((len(texts), WIDTH)), np.zeros(len(texts))
        for row, (text,) in enumerate(texts):
            chance = np.random.default_rng(int(text_digest([text]), 16))
            centre, odds[row] = KINDS[text.split()[0]]
            points[row, list(centre)] = list(centre.values())
            points[row] += 0.15 * chance.normal(size=WIDTH)
            odds[row] += chance.normal()
        return Scores(6 * points[:, :3], expit(odds), None, points)


def file(seed, **counts):
    chance = np.random.default_rng(seed)
    kinds = [kind.replace("_", "-") for kind, count in counts.items() for _ in range(count)]
    return [f"{kind} {''.join(chance.choice(list(string.ascii_lowercase), 8))}" for kind in kinds]


def usual(seed):
    return file(seed, a=120, b=90, c=60)


def summarise(*files, checked=None, unlabelled=None):
    texts = [text for own in files for text in own]
    by = np.repeat(np.arange(len(files)), list(map(len, files)))
    return analysis.summarise(Model(MadeUp(unlabelled)), texts, by, checked), texts


def found_kinds(*files, **options):
    summary, texts = summarise(*files, **options)
    return [pd.Series([texts[row].split()[0] for row in topic.rows]).mode()[0] for topic in summary.unfamiliar]


def test_another_subject_is_counted_apart_also_in_rows_beyond_the_sample(monkeypatch):
    monkeypatch.setattr(new_topics, "SAMPLE_ROWS", 300)
    summary, texts = summarise(usual(0) + file(1, foreign=30), usual(2) + file(3, foreign=90))
    (topic,) = summary.unfamiliar
    assert [texts[row] for row in topic.rows] == [text for text in texts if text.startswith("foreign")]
    assert topic.words[0] == "foreign" and topic.shares == {0: 0.1, 1: 0.25}
    assert len(topic.to_label) == 6 and set(topic.to_label) <= set(topic.rows)
    assert summary.shares[summary.shares["label"].isna()]["count"].tolist() == [30, 90]
    assert_allclose(summary.shares.groupby("group")["share"].sum(), 1)


def test_the_parts_of_one_topic_are_joined_and_two_topics_are_not():
    summary, _ = summarise(usual(0) + file(1, foreign_east=40, foreign_west=40, alien=30))
    assert [topic.size for topic in summary.unfamiliar] == [80, 30]


def test_a_topic_near_a_class_shows_only_against_an_earlier_file_or_the_one_it_was_fitted_on():
    later = usual(1) + file(2, subtle=30)
    assert found_kinds(later) == []
    assert found_kinds(usual(0), later) == ["subtle"]
    assert found_kinds(later, unlabelled=usual(0)) == ["subtle"]
    assert found_kinds(later, unlabelled=later) == []
    assert found_kinds(usual(0) + file(3, subtle=30), later) == []


def test_what_was_there_all_along_needs_more_evidence(monkeypatch):
    monkeypatch.setattr(
        novelty.Readings, "apartness", lambda self, branches: 2 - 20 * (branches.mean(self.scope) > 0.5)
    )
    later = usual(1) + file(2, foreign=30)
    assert found_kinds(later) == ["foreign"]
    assert found_kinds(usual(0) + file(3, foreign=30), later) == []


def test_the_wordings_of_one_template_are_one_text_and_no_chain_joins_others():
    notices = [
        (f"Your parcel has left our warehouse and is on its way, {name}",) for name in ["Al", "Bo", "Cy", "Di", "Ed"]
    ]
    others = list(zip(usual(0)[:20]))
    sample = topic_sample.TopicSample.of(map(topic_sample.SampledRow, range(25), notices + others))
    distinct, kept, stand_ins = sample.without_near_copies()
    assert sorted(distinct.copies.sum(1)) == [1] * 20 + [5] and stand_ins[kept].tolist() == list(range(21))
    words = [text.split()[1] for text in usual(1)]
    chain = [(" ".join(words[start : start + 10]),) for start in range(40)]
    assert len(group_near_copies(chain)) == 1 and max(map(len, find_templates(chain, 2))) < 10


def test_a_class_that_grows_or_gains_a_familiar_part_is_no_new_topic():
    assert found_kinds(usual(0), usual(1)) == []
    assert found_kinds(file(0, a=150, b=120), usual(1)) == []
    assert found_kinds(usual(0), usual(1) + file(2, familiar=90)) == []


def test_checks_that_no_class_fits_show_a_topic_and_one_stray_check_does_not():
    texts = file(2, subtle=30) + usual(1)
    checked = {row: None if row < 30 else texts[row][0] for row in range(0, 300, 6)}
    assert found_kinds(texts, checked=checked) == ["subtle"]
    assert found_kinds(texts, checked={row: label for row, label in checked.items() if row >= 24}) == []


def test_a_flood_of_one_message_is_a_topic_unless_a_class_fits_it():
    summary, _ = summarise(usual(0) + ["foreign hiring"] * 40)
    assert [topic.size for topic in summary.unfamiliar] == [40]
    assert found_kinds(usual(0), usual(1) + ["familiar outage"] * 40) == []


def test_a_long_job_reports_the_same_topic_with_its_copies():
    output = OutputColumns(Model(MadeUp()), OutputOptions(), new_topics.RunningSample())
    texts = list(zip(np.random.default_rng(0).permutation(usual(0) + file(1, foreign=30) * 3).tolist()))
    for start in range(0, len(texts), 50):
        output(texts[start : start + 50])
    assert output.sample.describe_unfamiliar(output.predictor).startswith("About 25% of the rows")


def test_known_answers_with_a_jobs_further_columns_join_those_of_other_texts():
    predictor, texts = MadeUp(), list(zip(usual(0)[:4]))
    whole = predictor.predict(texts, points=True)
    of_job = replace(whole.take([0, 2]), neighbours=np.zeros((2, 1), int))
    assert_allclose(new_topics.KnownAnswers(predictor, texts[::2], of_job)(texts).points, whole.points)


def test_a_sample_gives_a_small_period_its_rows_whatever_their_order():
    chance = np.random.default_rng(0)
    keys, periods = chance.integers(2**40, size=1_030), np.repeat([1, 2], [1_000, 30])
    keys[:200] = keys[0]
    chosen, order = topic_sample.choose_rows(keys, periods, 130), chance.permutation(1_030)
    assert np.bincount(periods[chosen]).tolist() == [0, 100, 30] and np.sum(keys[chosen] == keys[0]) == 20
    assert sorted(keys[order][topic_sample.choose_rows(keys[order], periods[order], 130)]) == sorted(keys[chosen])


def test_the_measures_of_branches_equal_plain_loops():
    chance = np.random.default_rng(0)
    points, values = unit_length(chance.normal(size=(80, 6))), chance.normal(size=80)
    branches = Branches.grow(points, np.ones(80), 8, 0.4)
    own_rows = [np.flatnonzero(row) for row in branches.inside]
    leads = [np.mean(values[own, None] > np.delete(values, own)) - 0.5 for own in own_rows]
    closures = [np.isin(np.argsort(-points[own] @ points.T)[:, 1:9], own).mean() for own in own_rows]
    assert len(own_rows) > 5
    assert_allclose(branches.lead(values), leads, atol=1e-5)
    assert_allclose(branches.closure(), closures, atol=1e-5)


@pytest.fixture
def parcels_are_new(monkeypatch):
    """The tiny LM finds no topics, so the detector is made to find the parcels, each of whose copies it must see."""
    seen = []

    def search(predictor, texts, size):
        seen.append(len(texts))
        rows = [row for row, (text,) in enumerate(texts) if "parcel" in text]
        return [Topic(rows, [], ["parcel"], {}, {None: len(rows) / len(texts)}, [], rows[-6:])]

    monkeypatch.setattr(new_topics, "search_texts", search)
    return seen


def test_python_and_the_command_suggest_a_new_files_topic_first(parcels_are_new, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts, labels = coded(90, 100)
    model = AutoBatchICL.from_pretrained(model_folder).fit(*coded(9))
    model.save_pretrained("m")
    rows = model.suggest(texts)
    assert len(set(rows)) == 16 and all("parcel" in texts[row] for row in rows[:6])
    model.add_examples([texts[row] for row in rows], [labels[row] for row in rows]).suggest(texts)
    assert parcels_are_new == [90]  # the examples now cover the file

    pd.DataFrame({"text": texts + texts[:1] * 30}).to_csv("in.csv", index=False)
    assert main(["suggest", "in.csv", "--model", "m", "--output", "picked.jsonl"]) == 0
    picked = [json.loads(line)["text"] for line in (tmp_path / "picked.jsonl").read_text().splitlines()]
    assert len(set(picked)) == 16 and all("parcel" in text for text in picked[:6]) and parcels_are_new == [90, 120]
