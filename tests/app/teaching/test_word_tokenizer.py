"""The student's quick ways with many texts equal the obvious ones."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_tokenizer
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import AutoTokenizer

from batchicl.app.teaching import linear, word_tokenizer
from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.task import inputs
from batchicl.utils.hashing import digest_of, strings_digest

TEXTS = ["the cat isn't in", "", "the cat", "12.50 (café) 東京 🙂 <|endoftext|> 's", "a"]
ANY_TEXT = st.text(st.sampled_from(" \t\n\r\xa0\x1cab1'\"\\é\u0301東🙂\ud83d"), max_size=12)


def byte_level():
    return Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())


def across_words():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator([" the cat"] * 9, trainers.BpeTrainer(show_progress=False))
    return tokenizer


def marking_the_start():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.Prepend("_")
    return tokenizer


def check(tokenizer, goes_by_words):
    quick = WordTokenizer(tokenizer)
    slow = [tokenizer.encode(f" {text}", add_special_tokens=False).ids for text in TEXTS]
    for _ in range(2):  # the second time, the words are known
        tokens, counts = quick(TEXTS)
        assert [each.tolist() for each in np.split(tokens, counts.cumsum()[:-1])] == slow
    assert quick._goes_by_words == goes_by_words


@pytest.mark.parametrize("make", [byte_level, across_words, marking_the_start])
def test_the_tokens_are_those_of_whole_texts(make):
    check(make(), goes_by_words=make is byte_level)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_tokenizers_go_by_words(name):
    check(AutoTokenizer.from_pretrained(name).backend_tokenizer, goes_by_words=True)


def test_the_remembered_words_are_bounded_and_never_copied(monkeypatch):
    monkeypatch.setattr(word_tokenizer, "KEPT_BYTES", 2_000)
    quick = WordTokenizer(byte_level())
    for number in range(100):
        quick([f"plumbingham{number}"])
    assert "plumbingham99" in quick._known and len(quick._known) < 20
    assert b"plumbingham" not in pickle.dumps(quick)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(ANY_TEXT, ANY_TEXT), max_size=3))
def test_the_shortcuts_for_plain_strings_change_nothing(pairs):
    fields = ("first", "second")
    assert inputs.read_texts(pairs, fields) == inputs.read_texts(list(map(list, pairs)), fields)
    firsts = [first for first, _ in pairs]
    assert inputs.read_texts(firsts, ("text",)) == inputs.read_texts([{"text": each} for each in firsts], ("text",))
    assert list(map(strings_digest, pairs)) == list(map(digest_of, pairs))
    assert list(map(linear._single_spaced, firsts)) == [" ".join(each.split()) for each in firsts]
