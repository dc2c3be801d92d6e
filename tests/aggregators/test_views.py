"""One battery for every view, and the list of views that a saved reader keeps."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from tiny import LABELS, QUERIES, TEXTS, wrap
from torch.nn.functional import normalize

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.support import ScaledFeatures, SupportSet
from batchicl.aggregators.reader.views import VIEWS, CentroidView, RelationView, View, standard_views, view_from
from batchicl.saved import migrate
from batchicl.utils import ngrams

FORMAT_1 = Path(__file__).parents[1] / "format_1"


@pytest.fixture(scope="module")
def state(encoder_folder):
    """Return the labelled features of pairs, with an encoder, so that every view applies."""
    pairs = [(f"{n} {TEXTS[n % 7]}", TEXTS[n * n % 7]) for n in range(12)]
    return wrap(aggregator="reader", encoder=encoder_folder).fit(pairs, ["x", "y", "z"] * 4).state_.labelled


@pytest.mark.parametrize("record", standard_views(), ids=lambda record: record["view"])
def test_a_view_ignores_order_and_other_texts_and_survives_json(record, state):
    def fit(rows):
        view = view_from(json.loads(json.dumps(record)))
        return ProbeEnsemble.fit([view], state.take(rows)._replace(targets=torch.tensor(rows) % 3))

    (probes, left_out), (other, other_left_out) = fit(list(range(9))), fit(list(range(9))[::-1])
    scores = probes.score(state.features[9:])
    assert scores.std(0).max() > 1e-3
    assert_allclose(other_left_out.flip(0), left_out, atol=1e-4)
    assert_allclose(other.score(state.features[10:11]), scores[1:2], atol=1e-4)


def test_a_new_view_changes_new_readers_and_no_saved_one(monkeypatch, model_folder, tmp_path):
    before = wrap(aggregator="reader").fit(TEXTS, LABELS).predict_proba(QUERIES)

    @dataclass(frozen=True)
    class Flat(View):
        name = "flat"

        @classmethod
        def standard(cls):
            return [cls()]

        def fit(self, support):
            return support.classes, torch.zeros(len(support.truth), support.classes)

        def score(self, state, texts):
            return torch.zeros(len(texts.points), state)

    monkeypatch.setattr("batchicl.aggregators.reader.views.VIEWS", [Flat, *VIEWS])
    assert_array_equal(wrap(aggregator="reader").fit(TEXTS, LABELS).predict_proba(QUERIES), before)
    assert ReaderAggregator.from_pretrained(FORMAT_1 / "reader").config.views == migrate._FORMAT_1_VIEWS
    reader = ReaderAggregator()
    reader.was_saved = True  # or its untrained weights would be refused
    wrap(aggregator=reader).save_pretrained(tmp_path)
    assert (
        AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).fit(TEXTS, LABELS).aggregator_.views[0]
        == Flat()
    )
    monkeypatch.undo()
    with pytest.raises(ValueError, match="no version 1 of the view 'flat'"):
        ReaderAggregator.from_pretrained(tmp_path)


def test_the_shipped_weights_are_for_the_standard_views():
    assert ReaderAggregator.from_pretrained().config.views == standard_views()


def test_views_without_their_input_are_silent():
    state = wrap(aggregator="reader").fit(TEXTS, LABELS).state_
    needy = [record["view"] in ("relation", "centroid") or "encoder" in record.values() for record in standard_views()]
    assert (state.loo_scores.abs().amax((0, 1)) == 0).tolist() == needy


@pytest.mark.parametrize("measure", ["coverage", "rare_terms"])
def test_a_relations_leave_one_out_scores_equal_refitting(state, measure):
    view, targets = RelationView(measure), torch.arange(12) % 3
    probes, left_out = ProbeEnsemble.fit([view], state._replace(targets=targets))
    reference, scaler, _ = probes.fitted[0].state
    points = scaler(view._measures(state.features, reference)).clamp(-3, 3).numpy()
    wanted = 3 * 3**0.5 * (np.eye(3)[targets] - 1 / 3)
    for row in range(12):
        others = np.arange(12) != row
        refitted = Ridge(view.penalty, fit_intercept=False).fit(points[others], wanted[others])
        assert_allclose(left_out[row, :, 0], refitted.predict(points[[row]])[0], atol=1e-4)


@pytest.mark.parametrize("several", [False, True])
def test_centroids_equal_plain_class_means(several):
    generator, truth = torch.Generator().manual_seed(0), torch.eye(3)[torch.arange(9) % 3]
    truth[:4, 2] += several * (1 - truth[:4, 2])
    points, wordings = (normalize(torch.randn(rows, 5, generator=generator)) for rows in (9, 3))
    weights, view = torch.arange(1.0, 10.0), CentroidView()
    examples, words = (ScaledFeatures(None, part, part) for part in (points, wordings))
    coef, left_out = view.fit(SupportSet(examples, truth, weights, weights / 45, words, {}))

    def plain(point, rows):
        sums = [wordings[c] + sum(weights[r] * points[r] for r in rows if truth[r, c]) for c in range(3)]
        return [10 * point @ total / total.norm() for total in sums]

    for row, point in enumerate(points):
        assert_allclose(left_out[row], plain(point, set(range(9)) - {row}), atol=0.03)
        assert_allclose(view.score(coef, examples)[row], plain(point, range(9)), atol=0.03)


def test_rare_terms_equal_a_plain_count(state):
    view, texts = RelationView("rare_terms"), state.features.texts
    probes, _ = ProbeEnsemble.fit([view], state)
    texts_with = Counter(term for text in texts for term in set(ngrams.characters(" ".join(text))))

    def weight(terms):
        return sum((0.1 + np.log((1 + len(texts)) / (1 + texts_with[term]))) ** 2 for term in terms)

    for text, measures in zip(texts, view._measures(state.features, probes.fitted[0].state[0]), strict=True):
        first, second = (set(ngrams.characters(field)) for field in text[:2])
        shared, sizes = weight(first & second), np.array([weight(first), weight(second)])
        assert_allclose(measures[:3], [*(shared / sizes), shared / sizes.prod() ** 0.5], atol=0.01)


def test_the_index_equals_a_plain_tf_idf():
    texts = [("the cat sat",), ("the dog sat down",), ("a bird",)]
    plain = TfidfVectorizer(analyzer=ngrams.words, sublinear_tf=True).fit_transform(text for (text,) in texts)
    index = ngrams.TfidfIndex(texts, ngrams.words)
    assert_allclose(index.cosines(), (plain @ plain.T).toarray(), atol=1e-5)
    assert_allclose(index.cosines(texts[1:2]), index.cosines()[1:2], atol=1e-5)
