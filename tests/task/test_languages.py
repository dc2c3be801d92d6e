import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tfidf import TfidfPredictor
from tiny import words, wrap

from batchicl import AutoBatchICL, Student
from batchicl.task import languages
from batchicl.utils.location import Location

EXAMPLES = ["My invoice is wrong.", "I was charged twice this month.", "My password fails.", "I cannot log in."]
LABELS = ["billing", "billing", "login", "login"]
ENGLISH = [f"Where is the invoice for my order {number}?" for number in range(32)]
GERMAN = [f"Wo ist die Rechnung für meine Bestellung {number}?" for number in range(8)]
WARNING = "About 20% of the texts seem to be in German, which the examples lack.*Label some"


def test_one_warning_names_the_language_and_its_share_and_changes_no_answer():
    predictor = TfidfPredictor(EXAMPLES, LABELS)
    with pytest.warns(UserWarning, match=WARNING):
        first = predictor.predict(ENGLISH + GERMAN)
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(predictor.predict(ENGLISH + GERMAN).probabilities, first.probabilities)


def test_a_language_that_an_example_has_gets_no_warning():
    predictor = TfidfPredictor([*EXAMPLES, "Ich habe mein Passwort vergessen."], [*LABELS, "login"])
    with warnings.catch_warnings(action="ignore"):
        predictor.predict(ENGLISH + GERMAN + ["n/a", "12345", "ok", "👍"] * 5)
    assert not predictor.languages.has_warned


def test_made_up_words_are_no_language():
    assert languages.describe_foreign([(words(seed, 3),) for seed in range(100)], ["en"]) is None


def test_unlabelled_texts_and_a_saved_student_get_the_warning_too(tmp_path):
    with pytest.warns(UserWarning, match=WARNING) as caught:
        model = wrap(aggregator="reader").fit(EXAMPLES, LABELS, unlabelled=ENGLISH + GERMAN)
        model.add_examples(["Reset my password."], ["login"]).predict(ENGLISH + GERMAN)
    assert sum("German" in str(each.message) for each in caught) == 1
    model.distill(ENGLISH).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=WARNING):
        Student.from_pretrained(tmp_path).predict(ENGLISH + GERMAN)


def test_a_few_queries_are_not_looked_at_and_a_million_only_in_a_small_sample(monkeypatch):
    looked_at = []
    monkeypatch.setattr(languages, "describe_foreign", lambda texts, known: looked_at.extend(texts))
    watch = languages.LanguageWatch(lambda: ["en"])
    watch.check([("Hallo",)] * 5)
    assert not looked_at
    for _ in range(250):
        watch.check([("Hello",)] * 4_000)
    assert 2_000 < len(looked_at) <= 3_000


@pytest.mark.filterwarnings("ignore:About .* of the texts", "ignore:For the other languages")
def test_a_file_with_other_languages_gets_the_multilingual_encoder_and_a_save_keeps_it(
    model_folder, encoder_folder, tmp_path, monkeypatch
):
    def fitted(unlabelled, multilingual=encoder_folder):
        monkeypatch.setattr("batchicl.wrappers.engine.MULTILINGUAL_ENCODER", str(multilingual))
        model = AutoBatchICL.from_pretrained(model_folder, dtype="float32")
        model.engine.default_encoder = Location("never/needed")
        return model.fit(["I was charged twice this month.", "The app keeps crashing."], [0, 1], unlabelled=unlabelled)

    things = ["invoice", "password", "parcel", "account", "order", "refund", "card", "address", "ticket", "phone"]
    english = [f"{start} with my {thing}?" for thing in things for start in ("Can you help", "What is wrong")]
    german = [f"Ich habe leider immer noch keine Antwort wegen {thing} bekommen." for thing in things]
    assert fitted(english).predictor_.lm.engine.encoder is None
    model = fitted(english + german)
    assert model.state_.labelled.features.has_embeddings
    model.save_pretrained(tmp_path)
    assert_allclose(
        AutoBatchICL.from_pretrained(tmp_path).predict_proba(german), model.predict_proba(german), atol=1e-4
    )
    with pytest.warns(UserWarning, match="Going on without the multilingual encoder"):
        assert not fitted(english + german, tmp_path / "gone").state_.labelled.features.has_embeddings
