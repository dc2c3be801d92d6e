"""Greetings, footers, signatures and quoted replies, and the words that must never be taken for them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tiny import HEADINGS, LABELS, QUERIES, TEXTS, coded, words, wrap

from batchicl import AutoBatchICL
from batchicl.prediction import passages
from batchicl.prediction.passages import log_within
from batchicl.prediction.splitting import Splitter
from batchicl.utils.feature_cache import FeatureCache

ROOT = Path(__file__).parents[2]
FOOTER = "\n\nThis message is private. Delete it if it is not for you."
SERVERS = "storage mail web build backup proxy print search login cache queue media".split()  # noqa: SIM905
GOODS = "mug lamp kettle chair desk rug clock vase pan fan bag pen".split()  # noqa: SIM905


def parts(split):
    return [split[at][split.field] for at in range(len(split))]


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_passages_probability_is_the_sum_over_the_stretches_that_hold_it(count):
    scores = 2 * torch.randn(count, 3, generator=torch.manual_seed(0))
    stretches = [range(first, last + 1) for last in range(count) for first in range(last + 1)]
    chances = torch.stack(
        [scores[each, 0].sum() + scores[each[0], 1] + scores[each[-1], 2] for each in stretches]
    ).softmax(0)
    expected = [
        sum(chance for each, chance in zip(stretches, chances, strict=True) if at in each) for at in range(count)
    ]
    assert_allclose(np.exp(log_within(scores.numpy())), expected, atol=1e-5)


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["Ab", "cd", "Hi,", "e.", "!", "\n", "\n\n", " ", " ", "好。", "x" * 130]), max_size=40)
)
def test_passages_hold_every_character_in_order(pieces):
    text = "".join(pieces).strip()
    assert "".join("".join(parts(Splitter((20,)).split((text,)))).split()) == "".join(text.split())


def test_a_salutation_and_a_footer_without_a_stop_before_it_are_passages():
    split = Splitter((30,)).split(("Hi all, my card in New York broke Sent from my phone",))
    assert parts(split) == ["Hi all,", "my card in New York broke", "Sent from my phone"]


def test_a_long_field_is_read_in_runs_beside_the_other_fields():
    text = f"{words(1, 6)}. {words(2, 200)}\n{words(3, 3)}! Ok. Yes. {'x' * 900}"
    split = Splitter((10, 50)).split(("Why?", text))
    assert {split[at][0] for at in range(len(split))} == {"Why?"}
    assert max(map(len, parts(split))) <= 100
    assert not Splitter((10, 900)).split(("Why?", text)).is_long


def test_a_footer_on_the_examples_changes_no_answer():
    expected = wrap(aggregator="reader").fit(TEXTS, LABELS).predict_proba(QUERIES[:2])
    model = wrap(aggregator="reader").fit([text + FOOTER for text in TEXTS], LABELS)
    for footer in ("", FOOTER):
        assert_array_equal(model.predict_proba([text + footer for text in QUERIES[:2]]), expected)
    assert model.examples_[0].text == TEXTS[0] + FOOTER


def test_a_texts_passages_do_not_depend_on_other_texts_or_on_saving(model_folder, tmp_path, monkeypatch):
    texts, labels = coded(12)
    queries = [f"Hello, dear people of the shop.\n{text}{FOOTER}" for text in coded(5, start=50)[0]]
    queries += ["plain", f"{words(0, 60)}. {texts[1]}. {words(1, 60)}"]
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(texts, labels)
    expected = model.predict_proba(queries)
    assert_allclose(np.concatenate([model.predict_proba([query]) for query in queries]), expected, atol=1e-4)
    model.save_pretrained(tmp_path)
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path).predict_proba(queries), expected)
    monkeypatch.setattr(passages, "MAX_PASSAGES", 3)
    assert_allclose(model.predict_proba(queries), expected, atol=1e-4)
    monkeypatch.setattr("batchicl.aggregators.reader.relevance.DOUBT", float("inf"))
    assert abs(model.predict_proba(queries[:5]) - expected[:5]).max() > 0.01, "all were read whole"


@pytest.mark.parametrize(
    ("heading", "is_quote"),
    [
        *((heading, False) for heading in [*HEADINGS, "On 3 May 2024 I wrote:", "On the form you wrote:"]),
        ("-----Original Message-----", True),
        ("On Tue, 4 May 2021 at 09:12, Jo <jo@example.org> wrote:", True),
        ("From: Jo\nSent: Monday 10:41\nTo: Help\nSubject: Hello", True),
    ],
)
def test_only_a_mail_clients_heading_takes_what_follows_out(heading, is_quote):
    message, selector = "I was charged twice for the same order.", passages.PassageSelector([], Splitter((80,)))
    for start, is_read in (("I need some help please.\n", not is_quote), ("", True)):
        parts = selector.select([selector.splitter.split((f"{start}{heading}\n{message}",))], FeatureCache()).parts
        assert any(message in part for (part,) in parts) == is_read


@pytest.fixture(scope="module")
def real():
    return AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-135M", progress=False)


def recurring_signals():
    """Yield examples and queries, as pairs of a text and its label, in which a phrase that recurs is what decides."""
    status = {"failed": "Status: FAILED", "ok": "Status: OK"}
    nightly = "Nightly check of the {} server finished.\n{}{}".format
    yield (
        [(nightly(name, "", line), y) for name in SERVERS[:4] for y, line in status.items()],
        [(nightly(name, "This is an automated message.\n", line), y) for name in SERVERS for y, line in status.items()],
    )
    endings = {"failed": "Backup failed.", "ok": "Backup completed."}
    backups = [(f"The job ran on the {name} server. {end}", y) for name in SERVERS for y, end in endings.items()]
    others = {
        "failed": [
            "The disk was full and the copy stopped.",
            "Could not reach the archive.",
            "The snapshot is corrupt.",
        ],
        "ok": ["All files were copied.", "The archive is up to date.", "The snapshot was verified."],
    }
    yield backups[:4] + [(text, y) for y, texts in others.items() for text in texts], backups[4:]
    predictions = {"negative": "Do not buy!", "positive": "Highly recommend!"}
    reviews = [(f"Bought the {name} last week. {end}", y) for name in GOODS for y, end in predictions.items()]
    others = {
        "negative": ["It broke on the first day.", "A waste of money.", "Terrible quality, stay away."],
        "positive": ["I love it.", "Works perfectly and looks great.", "Excellent value for the price."],
    }
    others = [(text, y) for y, texts in others.items() for text in texts]
    yield [*others, reviews[0]], reviews[1:]
    yield others, reviews


@pytest.mark.slow
@pytest.mark.parametrize("as_unlabelled", [False, True])
@pytest.mark.parametrize("case", range(4))
def test_on_a_real_model_a_recurring_phrase_that_tells_the_class_decides(real, case, as_unlabelled):
    examples, queries = list(recurring_signals())[case]
    texts, labels = zip(*queries, strict=True)
    real.fit(*zip(*examples, strict=True), unlabelled=texts if as_unlabelled else None)
    assert np.mean(real.predict(texts) == np.array(labels)) >= 0.95


@pytest.mark.slow
def test_on_a_real_model_a_later_sentence_turns_an_earlier_one(real):
    good = ["I love it.", "Works perfectly.", "Excellent value for the price.", "A great little gadget."]
    bad = ["It broke on the first day.", "A waste of money.", "Terrible quality.", "It does not work."]
    real.fit(good + bad, ["positive"] * 4 + ["negative"] * 4, instruction="Classify the sentiment of the review.")
    turned = {
        "It looked great. Then it broke.": "negative",
        "I expected junk. I was wrong, it is superb.": "positive",
        "Everyone said it was wonderful. It is not.": "negative",
    }
    for ending in ("", FOOTER):
        assert list(real.predict([text + ending for text in turned])) == list(turned.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        "{}" + FOOTER,
        *(f"I need some help please.\n{heading}\n{{}}" for heading in HEADINGS[:4]),
        "Good day to the whole help desk! {}",
        "{}\nWith thanks,\nNoor Haddad\nOffice manager",
        "{}\n\nOn 2 June, the shop wrote:\n> Your parcel has been handed to the courier.\n> It is due on Friday.",
    ],
)
def test_on_a_real_model_boilerplate_costs_next_to_nothing(real, form):
    examples, tickets = (pd.read_csv(ROOT / f"examples/tickets_{name}.csv") for name in ("labelled", "training"))
    real.fit(examples.text, examples.label)
    clean, full = (
        np.mean(real.predict(texts) == tickets.label) for texts in (tickets.text, map(form.format, tickets.text))
    )
    assert full >= clean - 0.03
