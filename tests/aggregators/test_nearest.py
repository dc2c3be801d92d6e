import numpy as np
import pytest
import torch
from tiny import CODES, LABELS, QUERIES, TEXTS, coded, tiny_model, tiny_tokenizer, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import NearestAggregator
from batchicl.aggregators.nearest import covering
from batchicl.protocol import Query


def prompt(model, text):
    fit = model.predictor_
    (shots,) = fit.aggregator.choose(fit.lm, fit.state, [Query((text,))])
    return fit.lm.prompter.text(shots, (text,))


def slow_answer(model, start, tokens):
    """Return the greedy answer after the tokens `start`, and its probability, from whole uncached prompts."""
    tokenizer = tiny_tokenizer()
    ids, probability = list(start), 1.0
    while len(ids) < len(start) + tokens and "\n" not in tokenizer.decode(ids[len(start) :]):
        with torch.no_grad():
            chance, token = model.lm(torch.tensor([ids]), use_cache=False).logits[0, -1].softmax(-1).max(0)
        probability *= float(chance)
        if token == tokenizer.eos_token_id:
            break
        ids.append(int(token))
    return tokenizer.decode(ids[len(start) :], skip_special_tokens=True).partition("\n")[0].strip(), probability


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "bloom", "mamba"])
def test_it_answers_as_the_lm_does_behind_the_chosen_examples(name):
    lm = tiny_model(name)
    lm.get_output_embeddings().weight.data[0] *= 2.5  # so that rows end at different steps
    model = wrap(lm, NearestAggregator(shots=2)).fit(TEXTS, LABELS, kind="generation")
    queries = [*QUERIES, *(words(n, 2) for n in range(6 * (name != "mamba")))]
    answers, confidence = model.generate(queries, 9, return_confidence=True)
    starts = model.predictor_.lm.prompter.answers.encode_prompts([prompt(model, text) for text in queries])
    expected, probabilities = zip(*(slow_answer(model, start, 9) for start in starts), strict=True)
    assert answers == list(expected)
    np.testing.assert_allclose(confidence, probabilities, rtol=2e-3)


def test_a_step_runs_one_token_a_row(lm, inputs_of):
    model = wrap(lm, "auto").fit(TEXTS, LABELS, kind="generation")
    with inputs_of(lm) as calls:
        model.generate(QUERIES[:2], 5)
    assert [ids.numel() for ids in calls[-4:]] == [2] * 4


def test_the_most_similar_example_comes_last_and_others_cover_the_rest():
    texts, labels = coded(30)
    model = wrap(aggregator=NearestAggregator(shots=2, coverage=3)).fit(texts, labels, kind="generation")
    shown = prompt(model, f"{texts[4]} {CODES['billing']}").split("\n\n")[1:-1]
    assert texts[4] in shown[1] and shown[0].endswith("billing")
    has = np.array([[1, 0], [1, 0], [0, 1]], dtype=bool)
    picks = [covering(np.array([0.9, 0.8, 0.5]), np.full(2, worth), has, 5) for worth in (0.0, 0.5)]
    assert picks == [[0, 1, 2], [0, 2, 1]]


def test_examples_give_way_to_the_answer_in_a_small_window():
    window = 160
    lm = tiny_model("gpt2", n_positions=window)
    model = wrap(lm, "nearest").fit(TEXTS, LABELS, kind="generation")
    fit = model.predictor_
    query = QUERIES[0]
    (shots,) = fit.aggregator.choose(fit.lm, fit.state, [Query((query,))])

    def prompt_ids(shown):
        return fit.lm.prompter.answers.encode_prompts([fit.lm.prompter.text(shown, (query,))])[0]

    def examples_behind_the_answer(new_tokens):
        """Return how many examples the prompt kept, by finding the prompt whose slow answer the model gives."""
        (answer,), (confidence,) = model.generate([query], new_tokens, return_confidence=True)
        # The most useful examples come last, so they are the ones to keep.
        endings = [shots[dropped:] for dropped in range(len(shots))]
        fitting = [ending for ending in endings if len(prompt_ids(ending)) + new_tokens <= window]
        for shown in fitting[:2]:  # a few tokens are kept spare, which may cost one more example
            expected, probability = slow_answer(model, prompt_ids(shown), new_tokens)
            if answer == expected and confidence == pytest.approx(probability, rel=2e-3, abs=0):
                return len(shown)
        pytest.fail("The answer does not follow from the most useful examples that fit.")

    assert examples_behind_the_answer(5) > examples_behind_the_answer(60)


def test_a_text_that_leaves_no_room_for_an_answer_gets_none_and_the_others_keep_theirs():
    model = wrap(tiny_model("gpt2", n_positions=160), "nearest").fit(TEXTS, LABELS, kind="generation")
    (alone,) = model.generate(QUERIES[:1], 30)
    with pytest.warns(UserWarning, match="too long"):
        assert model.generate([QUERIES[0], "long " * 100], 30) == [alone, None]
    assert alone


def test_changing_the_examples_and_saving_equal_a_fresh_fit(model_folder, encoder_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder, dtype="float32")
    expected = model.fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 5)
    model.fit(["x", *TEXTS[:3]], ["y", *LABELS[:3]], kind="generation").add_examples(TEXTS[3:], LABELS[3:])
    model.remove_examples([0]).save_pretrained(tmp_path)
    assert model.generate(QUERIES, 5) == AutoBatchICL.from_pretrained(tmp_path).generate(QUERIES, 5) == expected


def test_what_worked_on_an_automatic_model_still_does():
    model = wrap(aggregator="auto").fit(TEXTS, LABELS, kind="generation")
    assert isinstance(model.aggregator_, NearestAggregator)
    assert model.latents(QUERIES[:1], [model.state_.layer]).shape == (1, 7, 1, 2, 32)
    assert len(model.prompts("Hi")["one_shot"]) == analysis.meta_gradients(model, ["Hi"])["vectors"].shape[1] == 7


def test_there_is_room_for_the_longest_answer_and_a_cut_one_is_named():
    model = wrap(aggregator="nearest")
    assert model.fit(TEXTS, LABELS, kind="generation").predictor_.bound.room_to_answer == 32
    model.fit(["a", "b"], ["c", words(0, 12)], kind="generation")
    assert model.predictor_.bound.room_to_answer > len(tiny_tokenizer().encode(words(0, 12))) > 32
    with pytest.warns(UserWarning, match=r"1 of 1 answers ran out of tokens \(index 0\)"):
        model.generate(["a"], 1)
