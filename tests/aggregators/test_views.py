"""One battery for every view, and the list of views that a saved reader keeps."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.views import standard_views, view_from
from batchicl.aggregators.reader.views.base import View
from batchicl.format.schema import FORMAT_1_VIEWS

FORMAT_1 = Path(__file__).parents[1] / "format_1"


@pytest.fixture(scope="module")
def state():
    return wrap(aggregator="reader").fit([f"{n} {TEXTS[n % 7]}" for n in range(12)], ["x", "y", "z"] * 4).state_


@pytest.mark.parametrize("record", standard_views(), ids=lambda record: record["view"])
def test_a_view_ignores_order_and_other_texts_and_survives_json(record, state):
    def fit(rows):
        view = view_from(json.loads(json.dumps(record)))
        return Panel.fit([view], state.features[rows], torch.tensor(rows) % 3, torch.ones(9), state.wordings)

    (panel, left_out), (other, other_left_out) = fit(list(range(9))), fit(list(range(9))[::-1])
    scores = panel.score(state.features[9:])
    assert scores.std(0).max() > 1e-3
    assert_allclose(other_left_out.flip(0), left_out, atol=1e-4)
    assert_allclose(other.score(state.features[10:11]), scores[1:2], atol=1e-4)


def test_a_new_view_changes_new_readers_and_no_saved_one(monkeypatch, model_folder, tmp_path):
    before = wrap(aggregator="reader").fit(TEXTS, LABELS).predict_proba(QUERIES)
    monkeypatch.setattr(View, "classes", dict(View.classes))

    @dataclass(frozen=True)
    class Flat(View):
        name, rank = "flat", -1

        @classmethod
        def standard(cls):
            return [cls()]

        def fit(self, lesson):
            return lesson.classes, torch.zeros(len(lesson.targets), lesson.classes)

        def score(self, state, texts):
            return torch.zeros(len(texts.points), state)

    assert_array_equal(wrap(aggregator="reader").fit(TEXTS, LABELS).predict_proba(QUERIES), before)
    assert ReaderAggregator.from_pretrained(FORMAT_1 / "reader").config.views == FORMAT_1_VIEWS
    with pytest.warns(UserWarning, match="untrained"):
        wrap(aggregator=ReaderAggregator()).fit(TEXTS, LABELS).save_pretrained(tmp_path)
        assert AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).aggregator_.views[0] == Flat()
    monkeypatch.undo()
    with pytest.raises(ValueError, match="no version 1 of the view 'flat'"):
        ReaderAggregator.from_pretrained(tmp_path)


def test_the_shipped_weights_are_for_the_standard_views():
    assert ReaderAggregator.from_pretrained().config.views == standard_views()
