"""The parallel context, in which a query attends to examples that all start at the same position."""

import math
import warnings

import pytest
import torch
from numpy.testing import assert_allclose
from tiny import ARCHITECTURES, LABELS, QUERIES, TEXTS, architectures, tiny_model, tiny_tokenizer, wrap

from batchicl.aggregators import ReaderAggregator
from batchicl.protocol import Query, Read
from batchicl.studies.baselines import ZeroShot

encode = tiny_tokenizer().encode
POOLED = Read((1, 3), pooled=True)


def task_lm(lm, texts=TEXTS, labels=LABELS, route="auto"):
    return wrap(lm, ZeroShot(), route=route).fit(texts, labels, instruction="Sort.", list_labels=False)._predictor.lm


def queries(texts=QUERIES):
    return [Query((text,)) for text in texts]


@torch.no_grad()
def test_it_is_one_pass_under_a_block_mask_with_rescaled_attention(lm):
    bound = task_lm(lm, [f"{n} {TEXTS[n % 7]}" for n in range(12)], ["x", "z"] * 6)
    head, query = encode("Sort.\n\nA")[:-1], encode("Text: Hi\nLabel: ")
    blocks = [encode(f"Text: {text}\nLabel: {label}\n\nA")[:-1] for (text,), label in bound.prompter.shots]
    owner = torch.tensor([-1] * len(head) + [n for n, block in enumerate(blocks) for _ in block] + [99] * len(query))
    start = len(head) + max(map(len, blocks))
    positions = [
        *range(len(head)),
        *(len(head) + i for b in blocks for i in range(len(b))),
        *range(start, start + len(query)),
    ]
    is_query, is_example = owner == 99, (owner >= 0) & (owner < 99)
    mask = torch.where((owner[:, None] == owner) | (owner == -1), 0, -1e9)
    mask[is_query[:, None] & is_example & (owner != 4)] = -math.log(11 / 8)
    mask[~torch.ones_like(mask, dtype=torch.bool).tril()] = -1e9
    ids = torch.tensor([[*head, *(token for block in blocks for token in block), *query]])
    expected = lm(ids, mask[None, None], torch.tensor([positions]), output_hidden_states=True)

    exclude = torch.arange(12)[None] == 4
    output = bound.run(queries(["Hi"]), context="parallel", exclude=exclude, read=POOLED, score=True)
    own = expected.hidden_states[2][0, -len(query) + len(encode("Text:")) :]
    units = own / own.norm(dim=-1, keepdim=True)
    assert_allclose(output.latents[0, 0], torch.stack([own[-1], units.mean(0)]), atol=1e-4)
    assert_allclose(output.scores[0], expected.logits[0, -1].log_softmax(-1)[encode("xz")], atol=1e-4)


@torch.no_grad()
def test_with_one_example_it_is_the_one_shot_prompt(lm):
    bound = task_lm(lm)
    parallel, one_shot = (
        bound.run(queries(), context=context, examples=[2], read=POOLED, score=True)
        for context in ("parallel", "one_shot")
    )
    assert_allclose(parallel.latents, one_shot.latents[:, 0], atol=1e-4)
    assert_allclose(parallel.scores, one_shot.scores[:, 0], atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    "name", architectures(n for n, (route, _) in ARCHITECTURES.items() if route == "packed" and "longrope" not in n)
)
def test_cached_equals_uncached_on_every_architecture_that_supports_it(name):
    lm, exclude = tiny_model(name), torch.eye(2, 3, dtype=torch.bool)
    packed, plain = (
        task_lm(lm, TEXTS[:3], LABELS[:3], route).run(
            queries(QUERIES[:2]), context="parallel", exclude=exclude, read=POOLED, score=True
        )
        for route in ("packed", "plain")
    )
    assert_allclose(packed.latents, plain.latents, atol=1e-4 * max(1, plain.latents.abs().max()))
    assert_allclose(packed.scores, plain.scores, atol=2e-3)


@pytest.mark.parametrize("name", ["bloom", "mamba", "phi3+longrope"])
def test_elsewhere_the_default_is_zero_shot_and_says_so_once_but_a_request_raises(name):
    model = wrap(tiny_model(name), "auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(TEXTS[:3], LABELS[:3]).fit(TEXTS, LABELS).predict(QUERIES)
    assert sum("zero_shot context" in str(warning.message) for warning in caught) == 1
    assert model.state_.context == "zero_shot"
    with pytest.raises(ValueError, match="cannot run the parallel context"):
        model.with_aggregator(ReaderAggregator.from_pretrained(context="parallel")).fit(TEXTS, LABELS)


@pytest.mark.parametrize("route", ["packed", "plain"])
def test_no_instruction_no_lead_and_no_room_for_examples(lm, route):
    options = {"instruction": "", "list_labels": False, "template": "{text} = {label}"}
    empty, zero_shot = (
        wrap(lm, ReaderAggregator.from_pretrained(**reader), route=route).fit(TEXTS, LABELS, **options)
        for reader in ({"context_tokens": 0}, {"context": "zero_shot"})
    )
    assert_allclose(empty.predict_proba(QUERIES), zero_shot.predict_proba(QUERIES), atol=1e-4)


@torch.no_grad()
def test_the_cue_scores_run_no_label_tokens(lm, inputs_of):
    bound = task_lm(lm, TEXTS[:2], ["praise", "refund status"])
    bound.encode("zero_shot")
    with inputs_of(lm) as calls:
        scores = bound.run(queries(["Hi"]), context="zero_shot", score="at_cue").scores[0]
    assert tiny_tokenizer().decode(calls[0][0]) == " Hi\nLabel:"
    predicted = lm(torch.tensor([encode("Sort.\n\nText: Hi\nLabel:")])).logits[0, -1].log_softmax(-1)
    tokens = [predicted[encode(label)] for label in (" praise", " refund status")]
    assert_allclose(scores, [[each[0] for each in tokens], [each.mean() for each in tokens]], atol=1e-4)
