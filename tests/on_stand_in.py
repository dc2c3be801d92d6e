"""The cases that `test_devices.py` runs in a process of their own, because a device cannot be unregistered."""

import numpy as np
import pytest
import stand_in
import torch
from numpy.testing import assert_allclose
from stand_in import DEVICE
from tiny import LABELS, QUERIES, TEXTS, tagged, tiny_model, trained_attention, varied, wrap

from batchicl import analysis
from batchicl.aggregators import MeanAggregator, ReaderAggregator
from batchicl.aggregators.reader import combiner
from batchicl.train.on_latents.episodes import Episode, sample_episode
from batchicl.train.on_latents.module import ReaderModule
from batchicl.train.on_latents.synthetic import synthetic_bank
from batchicl.train.through_lm.adapter import AdapterModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.train.through_lm.module import LMModule
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.packed import PackedRoute

AGGREGATORS = {
    "mean": lambda: MeanAggregator(),
    "bayes": lambda: "bayes",
    "attention": lambda: trained_attention(),
    **{f"reader:{c}": lambda c=c: ReaderAggregator.from_pretrained(context=c) for c in ReaderAggregator.contexts},
}
ROUTES = ["packed", "cached", "plain"]
EXAMPLES = [TEXTS[n] for n in (1, 3, 5, 6)], ["praise", "praise", "refund", "refund status"]
TWO_CLASSES = EXAMPLES[0], ["a", "a", "b", "b"]


def small(name="llama"):
    return tiny_model(name, num_hidden_layers=2)


@pytest.fixture(scope="module")
def twins():
    """For each route, a model on the host and one on the device, so that the routes are tried once."""
    return {route: [wrap(small().to(device), route=route) for device in ("cpu", DEVICE)] for route in ROUTES}


def test_the_stand_in_refuses_what_cuda_refuses():
    here, there = torch.ones(3), torch.ones(3, device=DEVICE)
    index = torch.tensor([0], device=DEVICE)
    for mix in (
        lambda: here + there,
        lambda: here.add_(there),
        lambda: torch.cat([there, here]),
        lambda: there @ here,
        lambda: here[index],
        lambda: there.index_select(0, index.cpu()),
        lambda: there.index_put_((index,), here[:1]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(there)
    assert (there[index.cpu()] * torch.tensor(2.0)).tolist() == [2.0]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", AGGREGATORS)
def test_fit_predict_generate_and_save_agree_with_the_host(twins, tmp_path, name, route):
    host, device = (model.with_aggregator(AGGREGATORS[name]()).fit(*EXAMPLES) for model in twins[route])
    assert_allclose(device.predict_proba(QUERIES[:2]), host.predict_proba(QUERIES[:2]), atol=1e-3)
    device.save_pretrained(tmp_path)
    saved = type(device.aggregator_).from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), host.aggregator_.state_dict())
    if "generation" in host.aggregator_.kinds:
        host, device = (model.fit(TEXTS[:2], LABELS[:2], kind="generation") for model in (host, device))
        assert device.generate(QUERIES[:2], 3) == host.generate(QUERIES[:2], 3)


def test_pairs_unlabelled_texts_passages_and_exact_matches_agree_with_the_host(twins):
    pairs, labels = [(f"q{n}", f"a{n % 3}") for n in range(9)], [n % 8 for n in range(9)]
    unlabelled = [(f"{n} zzz {n}", f"zzz {n} zz") for n in range(16)]
    host, device = (
        model.with_aggregator("reader").fit(pairs, labels, unlabelled=unlabelled) for model in twins["packed"]
    )
    queries = [pairs[0], unlabelled[0], ("q", "It is late. " * 40)]
    assert_allclose(device.predict_proba(queries), host.predict_proba(queries), atol=1e-3)


@pytest.mark.parametrize("labels", [EXAMPLES[1], [["a"], ["a", "b"], ["b"], []]])
def test_the_mixture_agrees_with_the_host(twins, labels):
    host, device = (
        model.with_aggregator("reader").fit(EXAMPLES[0], labels, unlabelled=varied(100)) for model in twins["packed"]
    )
    assert device.state_.head.mixture_weight > 0
    for key, scores in host.state_.mixture.held_out.items():
        assert_allclose(device.state_.mixture.held_out[key].cpu(), scores, atol=1e-2)
    assert_allclose(device.predict_proba(QUERIES[:2]), host.predict_proba(QUERIES[:2]), atol=1e-3)


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("small"), wrap(small())
    model.lm.save_pretrained(folder), model.tokenizer.save_pretrained(folder)
    return str(folder)


def gradient(module, episode):
    torch.nn.functional.cross_entropy(*module(episode)).backward()
    return torch.cat([weight.grad.cpu().flatten() for weight in module.parameters() if weight.grad is not None])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_training_step_agrees_with_the_host(small_folder, labelled_file, tmp_path, name, route):
    data = TextEpisodes(file=str(labelled_file), shots=(1, 1), max_classes=2, queries=2)
    (name, _, context), gradients = name.partition(":"), []
    options = {"options": {"context": context}, "start_from": "shipped"} if context else {}
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        module = LMModule(small_folder, name, lora={"r": 2}, dtype="float32", **options).to(device)
        module.engine.choice = route, "the trials have run in the other cases"
        gradients.append(gradient(module, data.draw(data.train_tasks[0], "", True)))
    assert 0 <= (gradients[1] - gradients[0]).norm() < 1e-2 * gradients[0].norm()
    module.write(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_a_step_on_rows_agrees_with_the_host_and_never_waits_for_the_device(small_folder, labelled_file, kind):
    data, losses = TextEpisodes(file=str(labelled_file), kind=kind, shots=None), []
    for device in ("cpu", DEVICE):
        settings = {"aggregator": "reader", "lora": {"r": 2}, "base_model": small_folder, "start_from": "shipped"}
        module = AdapterModule(**settings, dtype="float32", pass_tokens=1).to(device)
        module.take_task(data.train_tasks[0])
        module.loss_of_rows([0])  # which runs the routes' trials
        stand_in.downloads.clear()
        losses.append(module.loss_of_rows([0, 1, 2], scale=torch.tensor(8.0, device=device)))
        losses[-1].backward()
    assert not stand_in.downloads
    assert_allclose(*(loss.item() for loss in losses), atol=1e-3)
    assert stand_in.downloads


def test_several_labels_scope_and_priors_agree_with_the_host(twins):
    def results(model):
        model = model.with_aggregator("reader").fit(*EXAMPLES, off_topic=TEXTS[:1], prior="examples")
        found = [model.in_scope(QUERIES), model.predict_proba(QUERIES)]
        return np.column_stack([*found, model.fit(TEXTS[:3], [["a"], ["a", "b"], []]).predict_proba(QUERIES)])

    assert_allclose(*map(results, twins["packed"]), atol=1e-3)


def test_a_training_step_on_latents_agrees_with_the_host():
    episode = sample_episode(ReaderAggregator().views, synthetic_bank(""), "")
    host, device = (
        gradient(ReaderModule(start_from="shipped").to(place), Episode(*(part.to(place) for part in episode)))
        for place in ("cpu", DEVICE)
    )
    torch.testing.assert_close(device, host, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "dtype", "aggregator"),
    [
        ("gemma2", torch.float32, lambda: "reader"),  # a sliding window
        ("bloom", torch.float32, lambda: "bayes"),
        ("llama", torch.float32, lambda: MeanAggregator(site="post_attention", epochs=2)),
        ("llama", torch.bfloat16, lambda: "reader"),  # refined logits
    ],
)
def test_other_models_and_options_agree_with_the_host(monkeypatch, name, dtype, aggregator):
    monkeypatch.setattr(combiner, "MIN_EXAMPLES", 2)
    host, device = (wrap(small(name).to(place, dtype), aggregator()).fit(*EXAMPLES) for place in ("cpu", DEVICE))
    assert device.route == host.route
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    assert_allclose(device.predict_proba(QUERIES), host.predict_proba(QUERIES), atol=tolerance)


@pytest.mark.parametrize("name", ["mean", "bayes", "attention", "reader:parallel"])
def test_the_analysis_agrees_with_the_host(twins, name):
    def results(model, texts=QUERIES[:2]):
        model = model.with_aggregator(AGGREGATORS[name]()).fit(*TWO_CLASSES)
        found = [analysis.influence(model, texts), analysis.uncertainty(model, texts, resamples=2)["total_entropy"]]
        if name == "mean":  # these do the same for every aggregator
            found += [
                model.latents(texts),
                analysis.nearest_examples(model, texts)["similarity"],
                analysis.mislabelled_examples(model)["doubt"],
                analysis.meta_gradients(model, texts)["vectors"],
                *analysis.layer_sweep(model, texts, ["a", "b"]).values(),
            ]
        return np.concatenate([part.ravel() for part in found])

    host, device = twins["packed"]
    assert_allclose(results(device), results(host), atol=1e-3)


@pytest.mark.parametrize("route", ["packed", "plain"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_mask_is_copied_from_the_host(inputs_of, name, route):
    model = wrap(small(name).to(DEVICE), "reader", route=route).fit(TEXTS, LABELS)
    stand_in.uploads.clear()
    with inputs_of(model.lm) as passes:
        model.predict(QUERIES)
    shown = sum(map(model._predictor.lm.example_length, range(len(TEXTS))))
    assert sum(stand_in.uploads) < 8 * sum(ids.numel() + shown for ids in passes)


def test_more_queries_in_a_pass_launch_no_more_kernels(twins):
    model = twins["packed"][1].with_aggregator("reader").fit(*EXAMPLES)

    def kernels(queries):
        stand_in.calls.clear()
        model.predict(queries)
        return sum(not call.is_view for call in stand_in.calls)

    assert kernels(QUERIES * 8) == kernels(QUERIES * 4)


@pytest.mark.parametrize("name", ["mean", "reader:parallel"])
def test_a_moved_model_asks_for_a_new_fit(name):
    model = wrap(small(), AGGREGATORS[name]()).fit(*EXAMPLES)
    expected = model.predict_proba(QUERIES)
    model.lm.to(DEVICE)
    for use in (model.predict, model.latents, lambda texts: analysis.influence(model, texts)):
        with pytest.raises(ValueError, match=r"fitted on cpu.*now on standin:0.*Call fit again"):
            use(QUERIES)
    assert_allclose(
        model.add_examples(["New"], ["praise"]).remove_examples([4]).predict_proba(QUERIES), expected, atol=1e-3
    )
    assert_allclose(model.fit(*EXAMPLES).predict_proba(QUERIES), expected, atol=1e-3)


def test_a_saved_cache_goes_to_each_blocks_own_device():
    fit = wrap(small(), "reader").fit(*EXAMPLES)._predictor
    split = small()
    split.model.layers[1].to(DEVICE)
    (route := PackedRoute(Backbone(split))).take_tensors(fit.lm.as_tensors())
    (devices,) = {tuple(keys.device.type for keys, _ in span.store.layers.values()) for span in route._spans.values()}
    assert devices == ("cpu", torch.device(DEVICE).type)


def test_spans_agree_with_the_host(twins):
    host, device = (model.with_aggregator("auto").fit(*tagged(4)).extract(tagged(2, 9)[0]) for model in twins["packed"])
    assert_allclose(
        *([[span["start"], span["score"]] for row in rows for span in row] for rows in (host, device)), atol=1e-3
    )
