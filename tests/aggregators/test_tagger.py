"""Spans, and the fields of JSON that are copied from the text."""

import itertools
import json
import random
import re
import unicodedata

import numpy as np
import pytest
import slow
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import tagged, tiny_model, wrap
from training import train

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import NearestAggregator, TaggerAggregator, probes
from batchicl.aggregators.tagger import boundaries
from batchicl.aggregators.tagger.probes import tags_of
from batchicl.aggregators.tagger.windows import latents_of, windows_of
from batchicl.task.copied import leaves
from batchicl.task.span_forms import Span
from batchicl.task.span_words import words
from batchicl.task.spec import TaskSpec
from batchicl.task.structured import RECORDS
from batchicl.task.task import Task

TEXTS, SPANS = tagged(24)
QUERIES, TRUTH = tagged(8, start=100)


def bare(rows):
    return [[{key: span[key] for key in ("start", "end", "label")} for span in spans] for spans in rows]


def assert_same(ours, theirs):
    assert bare(ours) == bare(theirs)
    assert_allclose(*([span["score"] for spans in rows for span in spans] for rows in (ours, theirs)), atol=2e-4)


@pytest.fixture(scope="module")
def model():
    return wrap(aggregator="auto").fit(TEXTS, SPANS)


def test_it_finds_new_values_and_reports_its_classes(model):
    assert bare(model.extract([*QUERIES, "", " \n"])) == [*TRUTH, [], []]
    assert (list(model.classes_), model.examples_[0]) == (["city", "price"], (TEXTS[0], SPANS[0]))
    with pytest.raises(ValueError, match="Call extract"):
        model.predict(QUERIES)


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from(
            ["to Oslo", "'s", " for $19.99", "\r\n", " ", "e\u0301", "👩‍👩‍👧", "去北京", "\u00a0", "<|endoftext|>"]
        ),
        max_size=8,
    )
)
def test_offsets_are_into_the_callers_own_string(model, pieces):
    text = "".join([*pieces, " Fly to Bern for $5.25 now"])
    (spans,) = model.extract([text])
    assert spans and all(text[span["start"] : span["end"]] == span["text"] == span["text"].strip() for span in spans)
    assert all(first["end"] <= second["start"] for first, second in itertools.pairwise(spans))


def test_line_ends_and_the_form_of_accents_change_only_the_offsets(model):
    text = "Café.\nFly to Bern for $5.25 now"
    ours, theirs = model.extract([text, "  " + unicodedata.normalize("NFD", text).replace("\n", "\r\n")])
    assert [span | {"start": span["start"] + 4, "end": span["end"] + 4} for span in ours] == theirs != []


def test_neither_order_nor_other_queries_nor_the_route_matter(model, monkeypatch):
    expected = model.extract(QUERIES)
    assert wrap(aggregator="auto").fit(TEXTS[::-1], SPANS[::-1]).extract(QUERIES) == expected
    assert_same([model.extract([query])[0] for query in QUERIES], expected)
    monkeypatch.setattr(Task, "canonical_order", lambda task: list(range(len(task))))
    for route in ("cached", "plain"):
        assert_same(wrap(aggregator="auto", route=route).fit(TEXTS, SPANS).extract(QUERIES), expected)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@torch.no_grad()
def test_a_words_latents_are_those_of_a_plain_pass_at_its_last_token(name):
    model = wrap(tiny_model(name), "auto").fit(TEXTS[:2], SPANS[:2])
    lm, texts = model.predictor_.lm, ["Where is Oslo", "Hi"]
    ours = latents_of(lm, [windows_of(text, words(text), 512)[0] for text in texts])
    for row, start in ((1, " Where"), (3, " Where is Oslo"), (6, " Hi"), (7, " Hi\n")):
        theirs = slow.run(model.lm, model.tokenizer.encode("Text:") + model.tokenizer.encode(start))[1][
            [1, 1, 2, 2], -1
        ]
        assert_allclose(ours[row], torch.nn.functional.normalize(torch.as_tensor(theirs), dim=-1), atol=1e-4)


def test_corrections_hold_and_equal_a_fresh_fit_and_a_save(model_folder, tmp_path, inputs_of):
    odd = [{"start": 1, "end": 3, "label": "part"}]  # within a word
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, SPANS)
    with inputs_of(model.lm) as calls:
        model.add_examples(["Flying", TEXTS[0]], [odd, []])
    assert sum(ids.numel() for ids in calls) < 20  # only the new text was read
    assert bare(model.extract(["Flying", TEXTS[0]])) == [odd, []]
    fresh = wrap(aggregator="auto").fit(["Flying", *TEXTS], [odd, [], *SPANS[1:]])
    model.save_pretrained(tmp_path)
    for other in (fresh, loaded := AutoBatchICL.from_pretrained(tmp_path)):
        assert_same(other.extract(QUERIES), model.extract(QUERIES))
    assert loaded.examples_ == model.examples_ and "token-classification" in (tmp_path / "README.md").read_text()
    with pytest.raises(ValueError, match="'City' is not a class"):
        model.add_examples(["to Rome"], [[(3, 7, "City")]])


def joined(texts, spans):
    starts = itertools.accumulate((len(text) + 1 for text in texts), initial=0)
    moved = [
        s | {"start": s["start"] + at, "end": s["end"] + at}
        for at, row in zip(starts, spans, strict=False)
        for s in row
    ]
    return " ".join(texts), moved


def test_documents_past_the_window_serve_as_examples_and_as_queries(inputs_of):
    example, (query, truth) = joined(*tagged(60)), joined(*tagged(80, start=100))
    model = wrap(aggregator="auto").fit([example[0]], [example[1]])
    with inputs_of(model.lm) as calls:
        (found,) = bare(model.extract([query]))
    assert sum(span in truth for span in found) >= 0.97 * max(len(truth), len(found))
    assert 512 < sum(ids.numel() for ids in calls) < 1.4 * len(model.tokenizer.encode(query))


def test_of_too_many_words_every_class_is_kept(monkeypatch):
    monkeypatch.setattr("batchicl.aggregators.tagger.examples.MAX_WORDS", 60)
    with pytest.warns(UserWarning, match="about 60 of the examples' words"):
        model = wrap(aggregator="auto").fit([*TEXTS, "Call Ana"], [*SPANS, [(5, 8, "name")]])
    assert model.state_.example_spans < 20 and [span["label"] for span in model.extract(["Call Ana "])[0]] == ["name"]


def test_scores_are_calibrated_where_labels_are_unsure():
    chance, (texts, spans) = random.Random(0), tagged(150)
    noisy = [[span for span in row if span["label"] == "price" or chance.random() < 0.6] for row in spans]
    found = wrap(aggregator=TaggerAggregator(threshold=0.1)).fit(texts, noisy).extract(tagged(40, start=500)[0])
    city, price = (
        np.mean([s["score"] for row in found for s in row if s["label"] == name]) for name in ("city", "price")
    )
    assert 0.45 < city < 0.8 < price


def test_span_probabilities_equal_a_sum_over_every_tagging():
    potentials = torch.randn(5, 3, generator=torch.manual_seed(0)).double()

    def taggings(start):
        yield []
        for first, end in itertools.combinations(range(start, 6), 2):
            yield from ([Span(first, end, 0), *rest] for rest in taggings(end))

    every = list(taggings(0))
    chances = torch.stack([(potentials * tags_of(5, spans)).sum() for spans in every]).softmax(0)
    totals = {
        span[:2]: sum(float(p) for p, spans in zip(chances, every, strict=True) if span in spans)
        for (span,) in (s for s in every if len(s) == 1)
    }
    assert boundaries.likely_spans([potentials[:2], potentials])[1] == pytest.approx(
        {k: p for k, p in totals.items() if p > 0.05}
    )
    assert_allclose(boundaries.log_likelihoods([potentials], [tags_of(5, every[7])]).exp(), chances[7:8])


def test_leaving_out_a_fold_in_closed_form_equals_refitting():
    torch.manual_seed(0)
    points, targets, folds = torch.randn(9, 4), torch.randn(9, 2), torch.arange(9) % 3
    dual_coef, kept = probes.fit_folds(points @ points.T, targets, 0.5, folds, 3), folds != 1
    refitted = probes.fit_dual(points[kept] @ points[kept].T, targets[kept], torch.full((6,), 0.5))[0]
    assert_allclose(points.T @ dual_coef[1], points[kept].T @ refitted, atol=1e-4)


@pytest.mark.parametrize(
    "span",
    [
        (5, 9, "city"),
        {"start": 4, "end": 10, "label": "city"},  # with the spaces around it
        {"start": 6, "end": 10, "label": "city"},  # UTF-16
        {"start": 8, "end": 12, "labels": ["city"], "text": "Oslo"},  # bytes
        {"start_offset": 2, "end_offset": 2, "label": "city", "text": "Oslo"},  # words
    ],
)
def test_other_forms_and_units_are_converted(span):
    text = "\N{AIRPLANE DEPARTURE} to Oslo now"
    assert Task.parse([text], [[span, span]], TaskSpec("spans")).labels == [[{"start": 5, "end": 9, "label": "city"}]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(7, 99, "city")], r"labels\[1\], the span from 7 to 99 is no part"),
        ([(4, 11, "a"), (7, 11, "b")], r"labels\[1\] has spans that overlap: 'to Oslo' and 'Oslo'"),
        ([{"start": 7, "end": 11, "label": "a", "text": "Rome"}], r"labels\[1\].* is 'Oslo', and not 'Rome'"),
        ([{"start": 7.5, "end": 11, "label": "a"}], r"labels\[1\], start and end must be whole"),
        ([(7, 11, None)], r"labels\[1\].* is missing"),
        ("city", r"labels\[1\] must be a list like"),
        ([(1, 2, "a")], "seem to count words"),
        ([], "No example has a span"),
    ],
)
def test_bad_spans_are_refused_with_their_row(spans, message):
    with pytest.raises(ValueError, match=message):
        wrap(aggregator="auto").fit(["Hello", "Fly to Oslo"], [[], spans], kind="spans")


def records(texts, spans):
    values = (
        {span["label"]: text[span["start"] : span["end"]] for span in row}
        for text, row in zip(texts, spans, strict=True)
    )
    return [value | {"price": float(value["price"][1:])} for value in values]


def test_with_enough_examples_copied_fields_are_tagged_and_nothing_is_generated(inputs_of):
    model = wrap(aggregator="auto").fit(TEXTS, records(TEXTS, SPANS))
    with inputs_of(model.lm) as calls:
        answers = model.generate(QUERIES)
    assert (answers, len(calls)) == (records(QUERIES, TRUTH), 1)
    ((city, price),) = model.extract([text := "\r\n  Fly to Be\u0301rn for $5.25 now"])
    assert (text[city["start"] : city["end"]], price["text"], price["label"]) == ("Be\u0301rn", "5.25", "price")


def parroting(model, answer):
    """An LM that gives an example's answer, whatever the query."""
    tokens = model.tokenizer.encode(json.dumps(answer))
    fit = model.predictor_
    fit.logits = lambda queries: (
        99 * torch.eye(384)[[[*tokens, 0][min(len(query.generated), len(tokens))] for query in queries]]
    )
    return model


@pytest.mark.parametrize("count", [3, 24])
@pytest.mark.parametrize(
    "form",
    [
        lambda record: record,
        lambda record: record | {"paid": True},
        lambda record: [record],
        lambda record: {"trips": [record]},
    ],
)
def test_no_value_of_an_example_is_given_unless_the_query_has_it(count, form):
    examples = records(TEXTS[:count], SPANS[:count])
    model = wrap(aggregator="auto").fit(TEXTS[:count], list(map(form, examples)))
    first = form(examples[0])
    queries = [*QUERIES[:2], "Where is the toilet?", f"{examples[0]['city']}ville?", TEXTS[0] + "!"]
    answers = parroting(model, {RECORDS: first} if isinstance(first, list) else first).generate(queries)
    for query, answer in zip(queries, answers, strict=True):
        assert answer is not None
        for _, value in leaves(answer):
            assert value is True or re.search(rf"\b{re.escape(str(value))}0?\b", query)
    assert answers[-1] == first


def test_without_that_rule_the_same_lm_leaks():
    examples = records(TEXTS[:3], SPANS[:3])
    model = wrap(aggregator=NearestAggregator(copy_fields=False)).fit(TEXTS[:3], examples)
    assert parroting(model, examples[0]).generate(["Where is the toilet?"]) == examples[:1]


def test_a_required_value_that_the_text_lacks_is_no_answer():
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    model = wrap(aggregator="auto").fit(
        TEXTS, [{"city": record["city"]} for record in records(TEXTS, SPANS)], schema=schema
    )
    with pytest.warns(UserWarning, match="values taken from the text.*city"):
        assert model.generate(["now"]) == [None]


def test_a_field_with_a_few_values_is_a_choice_among_them():
    answers = [{"mood": ("glad", "sad")[n % 2], "note": f"n{n}"} for n in range(24)]
    fit = wrap(aggregator="auto").fit(TEXTS, answers).predictor_
    assert fit.task.schema["properties"] == {
        "mood": {"enum": ["glad", "sad", None]},
        "note": {"type": ["null", "string"]},
    }


def test_highlighting_escapes_the_text_and_the_label():
    page = analysis.highlight(["<b>x</b> & y"], [[{"start": 3, "end": 4, "label": "<i>"}]])._repr_html_()
    assert re.sub("<.*?>", "|", page).strip("|\n") == "&lt;b&gt;|x|&lt;i&gt;||&lt;/b&gt; &amp; y"


@pytest.mark.parametrize("config", ["tagger", "lora"])
def test_training_changes_the_weights_and_the_result_extracts(config, model_folder, tmp_path):
    (file := tmp_path / "spans.jsonl").write_text(
        "\n".join(json.dumps({"text": t, "label": s}) for t, s in zip(TEXTS, SPANS, strict=True))
    )
    settings = {
        "model.base_model": str(model_folder),
        "data.file": str(file),
        "data.episodes": 2,
        "data.validation_episodes": 2,
        "keep": "last",
    }
    assert (
        train(config, tmp_path, **settings, **{"data.cache": str(tmp_path / "cache")} if config == "tagger" else {})
        == 0
    )
    model = AutoBatchICL.from_pretrained(tmp_path / "model").fit(TEXTS, SPANS)
    assert bare(model.extract(QUERIES)) == TRUTH
    assert not torch.equal(model.aggregator_.network.output.weight, TaggerAggregator().network.output.weight)
    assert config != "lora" or any(weight.any() for name, weight in model.lm.named_parameters() if "lora_B" in name)
    (row,) = analysis.evaluate(file, model, ["auto"], shots=8, draws=1).rows
    assert row["span_f1"] > 90
