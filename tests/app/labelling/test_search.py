"""These tests search a file for the rows of one class, with a small random LM."""

import json
import random

import pandas as pd
import pytest
import torch
from tiny import CODES, coded, coded_sets, tiny_model, tiny_tokenizer, words, wrap

from batchicl import AutoBatchICL
from batchicl.app.cli.main import main
from batchicl.app.labelling import search
from batchicl.wrappers.model.encoder import SentenceEncoder


def filler(count, length=3):
    return [words(f"filler {n}", length) for n in range(count)]


@pytest.fixture(autouse=True)
def no_spare_time(monkeypatch):
    """The small models are so fast that the usual budget would let them read the whole file."""
    for name in ("ENCODER_SECONDS", "BACKGROUND_SECONDS", "LM_SECONDS"):
        monkeypatch.setattr(search, name, 0.0)


@pytest.fixture
def encoded(monkeypatch):
    """This lists the texts that any encoder embeds."""
    seen, embed = [], SentenceEncoder.embed

    def record(encoder, texts):
        seen.extend(texts)
        return embed(encoder, texts)

    monkeypatch.setattr(SentenceEncoder, "embed", record)
    return seen


def test_a_rare_class_is_looked_for_in_the_whole_file(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("batchicl.app.labelling.labels_file.MAX_ROWS", 100)
    texts = filler(3000) + coded(9, 50)[0]
    model = AutoBatchICL.from_pretrained(model_folder).fit(*coded(6))
    assert sorted(model.suggest(texts, 3, like="Login")) == [3001, 3004, 3007]
    with pytest.raises(ValueError, match="no class 'theft'"):
        model.suggest(texts, 3, like="theft")
    model.save_pretrained(tmp_path / "m")
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
    flags = ["--model", str(tmp_path / "m"), "--output", str(tmp_path / "l.jsonl"), "--like", "login", "--count", "3"]
    main(["suggest", str(tmp_path / "in.csv"), *flags])
    records = list(map(json.loads, (tmp_path / "l.jsonl").read_text().splitlines()))
    assert sorted((record["row"], record["random"]) for record in records) == [
        (row, False) for row in (3003, 3006, 3009)
    ]


@pytest.mark.parametrize("are_synonyms", [True, False])
def test_a_paraphrase_with_no_shared_words_is_found(are_synonyms):
    """The paraphrase is found if its words have nearly the embeddings of the examples', and otherwise it is not."""
    synonyms = {"password": "key", "reset": "wiped"}
    tokenizer, lm = tiny_tokenizer.__wrapped__(), tiny_model()
    tokenizer.add_tokens([f" {word}" for word in [*synonyms, *synonyms.values()]])
    table = lm.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.data
    for word, synonym in synonyms.items():
        first, second = tokenizer.convert_tokens_to_ids([f" {word}", f" {synonym}"])
        table[[first, second]] = 0.2 * torch.randn(2, table.shape[1])
        if are_synonyms:
            table[second] = table[first] + 0.1 * table[second]
    examples = ["I password reset", "I reset password", "my parcel", "paid invoice"]
    model = wrap(lm, "reader", tokenizer).fit(examples, [1, 1, 0, 0])
    picks = model.suggest([*filler(1000, 2), "X key wiped"], 1, like=1)
    assert (picks == [1000]) == are_synonyms


def test_the_order_of_rows_and_of_examples_does_not_matter(encoder_folder):
    texts = filler(700) + coded(9, 50)[0]
    shuffled = random.Random(0).sample(texts, len(texts))
    examples, labels = coded(6)
    model = wrap(aggregator="reader", encoder=str(encoder_folder))
    first = model.fit(examples, labels).suggest(texts, 12, like="login")
    second = model.fit(examples[::-1], labels[::-1]).suggest(shuffled, 12, like="login")
    assert [texts[row] for row in first] == [shuffled[row] for row in second]


def test_the_encoder_reads_only_what_the_budget_allows(encoder_folder, encoded, monkeypatch):
    texts = filler(1000)
    model = wrap(encoder=str(encoder_folder)).fit(*coded(6))
    model.suggest(texts, 3, like="login")
    assert 128 <= len(set(encoded) & set(texts)) <= 256  # the best rows, and the sample of the file
    monkeypatch.setattr(search, "ENCODER_SECONDS", 10.0)
    model.suggest(texts, 3, like="login")
    assert set(texts) <= set(encoded)


def test_a_script_that_the_encoder_cannot_read_is_searched_without_it(encoder_folder, encoded):
    chance = random.Random(0)
    noise = ["".join(chance.choices("абвгдежзиклмнопрстуф ", k=12)) for _ in range(600)]
    examples = ["密码重置了", "我的密码重置", "счёт оплачен", "мой счёт"]
    model = wrap(aggregator="reader", encoder=str(encoder_folder))
    with pytest.warns(UserWarning, match="does not know the examples' script"):
        model.fit(examples, ["login", "login", "billing", "billing"])
    assert model.suggest([*noise, "请重置密码"], 1, like="login") == [600]
    assert not encoded


def test_one_of_several_labels_is_found():
    texts, labels = coded_sets(8, 50)
    picks = wrap(aggregator="reader").fit(*coded_sets(16)).suggest(texts + filler(600), 3, like="login")
    assert len(picks) == 3
    assert all(row < len(texts) and "login" in labels[row] for row in picks)


def test_every_field_is_searched():
    def rows(bodies):
        return [{"subject": words(body, 1), "body": body} for body in bodies]

    examples, labels = coded(6)
    model = wrap(aggregator="reader").fit(rows(examples), labels)
    assert sorted(model.suggest(rows(coded(6, 50)[0] + filler(600)), 2, like="login")) == [1, 4]


def test_a_class_that_has_only_a_description_is_found():
    model = wrap(aggregator="reader").fit(*coded(6), descriptions={"theft": "wallet stolen"})
    assert model.suggest([*filler(600), "my wallet stolen"], 1, like="theft") == [600]


@pytest.mark.parametrize(
    ("names", "is_telling"),
    [
        (["0", "1"], False),
        (["A", "B"], False),
        (["LABEL_0", "LABEL_1"], False),
        (["card lost", "card found"], True),
        (["好", "坏"], True),
        (["urgent"], True),
    ],
)
def test_a_name_counts_only_if_it_has_a_word_of_its_own(names, is_telling):
    assert search.Clues([], [], [(name,) for name in names], 0).is_name_telling == is_telling


def test_examples_copies_and_blanks_are_passed_over():
    examples, labels = coded(6)
    model = wrap().fit(examples, labels)
    assert model.suggest([*examples, " "], 3, like="login") == []
    assert model.suggest([*examples, "", CODES["login"], CODES["login"]], 3, like="login") == [7]
    with pytest.raises(ValueError, match="From 1 to 1,250 rows"):
        model.suggest(examples, 0, like="login")
