"""Ends that are included, and spans that leave out a part of a word."""

import warnings

import pytest
from tiny import wrap

from batchicl.task.task import Task

CITIES = ["Oslo", "Lima", "Praha", "Sofia", "Porto", "Tokio", "Kairo", "Rooma", "Ann", "Malaga", "Genova", "Osaka"]


def marked(parts, form="We need {} for it", shorter=0):
    start = form.index("{")
    return [form.format(part) for part in parts], [[(start, start + len(part) - shorter, "x")] for part in parts]


def parts_of(task):
    return [text[start:end] for (text,), spans in zip(task.texts, task.spans, strict=True) for start, end, _ in spans]


@pytest.mark.parametrize(
    "parts",
    [
        ["B-7", "Type-C", "COVID-9"],
        ["C++", "g++", "C#"],
        ["Acme (UK)", "Bolt [EU]", 'the "Star"'],
        ["U.S.", "S.A.", "Inc."],
        ["2.5", "3/4", "5%", "14B"],
        ["Monday", "Friday", "Sunday", "Tuesday"],
    ],
)
def test_included_ends_are_converted_where_spans_are_unfinished_without_them(parts):
    with pytest.warns(UserWarning, match="include their end"):
        assert parts_of(Task.parse(*marked(parts, shorter=1))) == parts


@pytest.mark.parametrize("parts", [["14B", "3A", "22F"], ["Acme Inc.", "Bolt Ltd.", "Yahoo!"], ["A-", "B+", "5€"]])
def test_spans_that_may_lack_their_last_character_stay_and_are_questioned(parts):
    with pytest.warns(UserWarning, match="add 1 to each end"):
        assert parts_of(Task.parse(*marked(parts, shorter=1))) == [part[:-1] for part in parts]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        *("Fly to {}.", "To {}, then home", 'It is "{}" now', "A city ({}) or so", "{}'s port", "An {}-based firm"),
        *(
            "{}ssa on tänään hyvin kylmä ja pimeä ilta",
            "Ben {}da oturuyorum",
            "Das ist {}s Hafen",
            "Ana fi al{} alyawm",
        ),
    ],
)
def test_right_offsets_are_kept_in_silence(form):
    assert parts_of(Task.parse(*marked(CITIES, form))) == CITIES


def test_offsets_that_are_simply_wrong_are_still_questioned():
    with pytest.warns(UserWarning, match="within a word"):
        Task.parse(*marked(CITIES, shorter=2))


@pytest.mark.parametrize(
    "form", ["Es ist {}s Hafen", "Ben {}da oturuyorum", "Anna se {}lle heti", "Ana fi al{} alyawm"]
)
def test_an_affix_that_every_example_leaves_out_is_left_out_of_new_words(form):
    new = ["Sevilla", "Annaba", "Dakar"]  # which start as an affix or an example does
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = wrap(aggregator="auto").fit(*marked(CITIES, form))
    assert [[span["text"] for span in spans] for spans in model.extract(marked(new, form)[0])] == [
        [name] for name in new
    ]
