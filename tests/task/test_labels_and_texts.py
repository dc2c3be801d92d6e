"""Labels and texts as callers really have them."""

import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, IntEnum
from threading import Event

import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_val_score
from tiny import LABELS, QUERIES, TEXTS, tiny_tokenizer, wrap

from batchicl import AutoBatchICL, BatchICLClassifier
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.wrappers.text.tokenizer import TextTokenizer

Topic = Enum("Topic", {"A": "late_parcel", "B": "praise"}, type=str)
Level = IntEnum("Level", ["LOW", "HIGH"])


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def test_how_an_accent_or_a_space_is_encoded_changes_no_answer():
    def answers(spell, space):
        wording = {"instruction": spell("Trié."), "template": spell("Résumé: {text}\nLabel: {label}")}
        model = wrap().fit([spell("Un café"), "Late"], [spell("café"), f"d{space}e"], **wording)
        return model.predict_proba([spell("Thé ou café")])

    assert_array_equal(answers(decomposed, "\N{NO-BREAK SPACE}"), answers(str, " "))


@pytest.mark.parametrize("labels", [["café", decomposed("café")], ["a b", "a\N{NO-BREAK SPACE}b"]])
def test_labels_that_look_alike_are_one_class_unless_they_are_meant(labels):
    assert len(wrap().fit(TEXTS[:3], [*labels, "other"]).classes_) == 2
    assert sorted(labels) == list(wrap().fit(TEXTS[:2], labels, new_classes=labels).classes_)


def test_a_text_with_two_labels_gets_one_warning_that_names_the_rows():
    with pytest.warns(UserWarning) as caught:
        model = wrap().fit(["a", "b", "a", "c", "b", "c"], ["x", "x", "y", "y", "y", "y"])
        model.add_examples(["d"], ["x"]).add_examples(["c", "e", "e"], ["x", "x", "y"])
    assert [str(warning.message).partition("(")[2] for warning in caught] == [
        "index 0 and 2, 1 and 4).",
        "index 7 and 8).",
    ]


@pytest.mark.parametrize(("labels", "options"), [(list(Topic), "late parcel, praise"), (list(Level), "1, 2")])
def test_enums_are_worded_by_value_and_returned_as_given(labels, options):
    model = wrap().fit(TEXTS[:2], labels)
    assert f"Options: {options}." in model.prompts("Hi")["zero_shot"]
    assert all(type(label) is type(labels[0]) for label in model.predict(QUERIES))
    assert len(cross_val_score(BatchICLClassifier(model), TEXTS[:4], labels * 2, cv=2, error_score="raise")) == 2


@pytest.mark.parametrize("labels", [[0, 2**63 + 1], [-1, 2**63], [0.5, 2**53 + 1], [1, 2**70]])
def test_large_integers_are_returned_as_given(labels, model_folder, tmp_path):
    wrap().fit(TEXTS[:2], labels).save_pretrained(tmp_path)
    classes = AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).classes_.tolist()
    assert list(map(repr, classes)) == list(map(repr, labels))


def test_label_names_are_copied():
    names = {0: "late", 1: "praise"}
    model = wrap().fit(TEXTS[:2], [0, 1], label_names=names)
    names[0] = "other"
    assert "Options: late, praise." in model.add_examples(TEXTS[2:3], [0]).prompts("Hi")["zero_shot"]


def test_the_last_example_of_the_only_named_class_can_be_removed():
    model = wrap().fit(TEXTS[:3], [0, 1, 2], label_names={2: "refund"}).remove_examples([2])
    assert list(model.classes_) == [0, 1]
    assert "refund" in model.add_examples(["Back"], [2]).prompts("Hi")["zero_shot"]


def test_empty_texts_are_named():
    model = wrap().fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match=r"2 of 3 texts are empty.*index 0, 2"):
        model.predict(["", "Hi", " \n"])
    with warnings.catch_warnings(action="error"):
        model.predict(["Hi"])


@pytest.mark.parametrize("where", ["label", "wording", "instruction"])
def test_a_huge_label_is_refused_before_it_is_tokenised(where, monkeypatch):
    model, huge = wrap(), "word " * 10**6
    options = {"wording": {"label_names": {"x": huge}}, "instruction": {"instruction": huge}}.get(where, {})
    monkeypatch.setattr(TextTokenizer, "encode", None)
    with pytest.raises(ValueError, match=r"5,000,000 characters|no room") as caught:
        model.fit(TEXTS[:2], ["x", huge if where == "label" else "y"], **options)
    assert len(str(caught.value)) < 200


def test_a_thread_that_tokenises_meanwhile_cannot_turn_text_into_a_control_token(monkeypatch):
    tokenizer, text = TextTokenizer(tiny_tokenizer()), "a <|endoftext|> b"
    expected, waiting, go = tokenizer.encode([text]), Event(), Event()
    backend_class = type(tokenizer.original.backend_tokenizer)
    encode_batch = backend_class.encode_batch

    def held(backend, *arguments, **options):
        if backend.encode_special_tokens:  # the setting is made, and not yet used
            waiting.set()
            go.wait(30)
        return encode_batch(backend, *arguments, **options)

    monkeypatch.setattr(backend_class, "encode_batch", held)
    with ThreadPoolExecutor(1) as pool:
        literal = pool.submit(tokenizer.encode, [text])
        assert waiting.wait(30)
        monkeypatch.undo()
        tokenizer.encode(["ordinary"])
        go.set()
    assert literal.result() == expected


def test_a_label_that_likely_means_no_label_gets_a_warning_unless_it_is_meant():
    model, texts = wrap(aggregator="reader"), ["aa", "bb", "cc", "dd", "ee"]
    with pytest.warns(UserWarning, match="label -1 is learned as a class.*unlabelled="):
        model.fit(texts, [0, 1, 2, -1, -1])
    with warnings.catch_warnings(action="error"):
        model.fit(texts, [0, 1, 2, -1, -1], new_classes=[-1])
        model.fit(texts, [0, 1, 1, 0, -1])


def test_the_examples_prior_is_balanced_if_the_classes_have_only_descriptions():
    spec = TaskSpec(descriptions={"late": "The order is late.", "praise": "The customer is pleased."})
    of_examples = Task.parse([], [], spec, prior="examples")
    assert of_examples.identity() == Task.parse([], [], spec, prior="balanced").identity()
