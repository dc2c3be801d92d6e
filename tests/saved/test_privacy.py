"""What a save must not hold, and what it must, so that it answers as the model did."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from tiny import CODES, LABELS, QUERIES, TEXTS, coded, tiny_tokenizer, varied, words

from batchicl import AutoBatchICL
from batchicl.wrappers.model import int8

FORMAT_1 = Path(__file__).parents[1] / "format_1"
SKEWED = [f"{words(f'traffic {n}', 1)} {CODES['login']}" for n in range(30)]
EVEN = varied(150)


@pytest.fixture
def base(model_folder):
    return AutoBatchICL.from_pretrained(model_folder, dtype="float32")


@pytest.mark.parametrize(("unlabelled", "prior"), [(SKEWED, "unlabelled"), (EVEN, None)], ids=["prior", "mixture"])
@pytest.mark.parametrize("include_state", [True, False])
def test_a_save_has_what_unlabelled_texts_showed_and_none_of_them(base, tmp_path, unlabelled, prior, include_state):
    without = base.fit(*coded(9)).predict_proba(QUERIES)
    base.save_pretrained(tmp_path / "without")
    expected = base.fit(*coded(9), unlabelled=unlabelled, prior=prior).predict_proba(QUERIES)
    assert abs(expected - without).max() > 0.05
    for name in ("first", "second"):
        base.save_pretrained(tmp_path / name, include_state=include_state)
        content = b"".join(path.read_bytes() for path in (tmp_path / name).iterdir())
        assert not any(text.split()[0].encode() in content for text in unlabelled)
        base = AutoBatchICL.from_pretrained(tmp_path / name)
        assert_array_equal(base.predict_proba(QUERIES), expected)
    if include_state:  # nor their features
        sizes = [
            sum(map(len, load_file(tmp_path / name / "batchicl_state.safetensors").values()))
            for name in ("first", "without")
        ]
        assert sizes[0] == sizes[1]


def test_the_shares_outlast_a_new_class_and_the_mixture_stays_with_its_models(base, tmp_path):
    base.fit(*coded(9), unlabelled=SKEWED, prior="unlabelled").save_pretrained(tmp_path)
    billing, login, shipping = base.predictor_.log_prior.tolist()
    assert login > billing + 1
    grown = AutoBatchICL.from_pretrained(tmp_path).add_examples(["hello"], ["greeting"])
    assert_allclose(grown.predictor_.log_prior, [billing, 0, login, shipping])
    base.fit(*coded(9), unlabelled=EVEN).save_pretrained(tmp_path, include_state=False)
    assert len(AutoBatchICL.from_pretrained(tmp_path, "bayes").examples_) == 9  # the user asked for no prior
    assert AutoBatchICL.from_pretrained(tmp_path).state_.mixture
    assert AutoBatchICL.from_pretrained(tmp_path, "reader").state_.mixture is None
    assert AutoBatchICL.from_pretrained(tmp_path, base_model=FORMAT_1 / "base").state_.mixture is None


def test_a_format_2_save_with_unlabelled_texts_answers_as_a_fit_on_them(base, tmp_path):
    texts, labels = [words(n, 2) for n in range(16)], list(range(8)) * 2
    unlabelled = [f"{text} x" for text in texts]
    today = base.fit(texts, labels, unlabelled=unlabelled, prior="balanced").predict_proba(unlabelled)
    base.fit(texts, labels, prior="balanced").save_pretrained(tmp_path, include_state=False)
    for name, changes in (
        ("config", {"format": 2, "checksums": {}}),
        ("examples", {"unlabelled": [{"text": text} for text in unlabelled]}),
    ):
        path = tmp_path / f"batchicl_{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert_allclose(loaded.predict_proba(unlabelled), today, atol=1e-5)


def test_the_card_has_no_local_path(model_folder, encoder_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder).fit(TEXTS, LABELS).save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert card.count("a local folder") == 2 and str(model_folder.parent) not in card


@pytest.mark.filterwarnings("error")
def test_a_tokenizer_that_is_not_the_bases_is_saved(base, tmp_path):
    AutoBatchICL(base.lm, base.tokenizer).fit(TEXTS, LABELS).save_pretrained(tmp_path / "same")
    assert not (tmp_path / "same/batchicl_tokenizer.json").exists()
    model = AutoBatchICL(base.lm, copy.deepcopy(tiny_tokenizer(bos=True))).fit(TEXTS, LABELS)
    expected = model.predict_proba(TEXTS[:1] + QUERIES[:2])
    for name in ("first", "second"):
        model.save_pretrained(tmp_path / name)
        model = AutoBatchICL.from_pretrained(tmp_path / name)
        assert_array_equal(model.predict_proba(TEXTS[:1] + QUERIES[:2]), expected)


@pytest.mark.filterwarnings("ignore:Fitting again")
def test_an_int8_save_opens_where_int8_cannot_run(base, tmp_path, monkeypatch):
    base.fit(TEXTS, LABELS).save_pretrained(tmp_path)
    path = tmp_path / "batchicl_config.json"
    path.write_text(path.read_text().replace('"dtype": "float32"', '"dtype": "int8"'))
    monkeypatch.setattr(int8, "Int8Weight", lambda *_: pytest.fail("It was quantised."))
    assert AutoBatchICL.from_pretrained(tmp_path, dtype="auto").predict(TEXTS[:1]) == LABELS[:1]
    monkeypatch.setattr(int8, "can_run", lambda device: False)
    assert AutoBatchICL.from_pretrained(tmp_path).predict(TEXTS[:1]) == LABELS[:1]


def test_training_figures_go_only_with_the_weights_that_they_measured(tmp_path):
    folder = shutil.copytree(FORMAT_1.with_name("format_2") / "trained", tmp_path / "trained")
    options = {"base_model": FORMAT_1 / "base"}
    model = AutoBatchICL.from_pretrained(folder, **options)
    others = AutoBatchICL.from_pretrained(folder, "reader", **options), model.with_aggregator("reader")
    for number, each in enumerate([model, *others]):
        each.save_pretrained(tmp_path / str(number))
        assert ("held-out rows" in (tmp_path / str(number) / "README.md").read_text()) == (each is model)
        assert (tmp_path / str(number) / "batchicl_trained_rows.json").exists()  # the adapter still knows them
