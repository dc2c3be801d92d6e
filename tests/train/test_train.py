"""Training the reader on the latents of a frozen LM."""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO

import pandas as pd
import pytest
import torch
import yaml
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap
from torch.nn.functional import cross_entropy
from training import CONFIGS, train

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.holdout import balanced_turns
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.data.tasks import TaskData, TaskSource
from batchicl.protocol import Query
from batchicl.train.on_latents import banks
from batchicl.train.on_latents.episodes import Episode, sample_episode
from batchicl.train.on_latents.module import ReaderModule, best_fixed_weights
from batchicl.train.on_latents.synthetic import synthetic_bank

READER = ReaderAggregator.from_pretrained()
WORDING = {"instruction": "Task: sort #1, naïvely", "template": "Ticket: {text}\nTopic: {label}"}


@pytest.mark.slow
def test_synthetic_training_needs_no_data_learns_and_repeats(tmp_path, capsys):
    sizes = {"data.synthetic_episodes": 120, "data.validation_episodes": 20, "trainer.accumulate_grad_batches": 2}
    for name in ("a", "b"):
        assert train("reader_synthetic.yaml", tmp_path / name, **sizes) == 0
    assert "fixed weights accuracy" in capsys.readouterr().out
    first, second = (ReaderAggregator.from_pretrained(tmp_path / name / "model") for name in ("a", "b"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)

    def loss(reader):
        episodes = [sample_episode(READER.views, synthetic_bank(f"new {n}"), "") for n in range(40)]
        return sum(
            cross_entropy(ViewCombiner.fit(reader.network, reader.views, x, y, torch.ones(len(y)))(q), t)
            for x, y, q, t in episodes
        )

    assert loss(first) < loss(ReaderAggregator.untrained())
    assert wrap(aggregator=first).fit(TEXTS, LABELS).predict_proba(QUERIES).shape == (4, 4)


@pytest.mark.slow
def test_training_on_task_folders_reads_each_latent_once(task_folder, model_folder, tmp_path, monkeypatch, capsys):
    task_folder("one"), task_folder("two")
    settings = {
        "data.folder": str(tmp_path),
        "data.cache": str(tmp_path / "cache"),
        "data.train_tasks": ["one"],
        "data.validation_tasks": ["two"],
        "data.recipes": [{"model": str(model_folder), "shots": 2, "rows": 12}],
        "keep": "last",
        **dict.fromkeys(["data.episodes", "data.synthetic_episodes", "data.validation_episodes"], 4),
    }
    assert train("reader.yaml", tmp_path / "out", **settings) == 0
    assert len(list((tmp_path / "cache").iterdir())) == 2
    monkeypatch.setattr(banks, "_extract", lambda *_: pytest.fail("the cache was not used"))
    assert train("reader.yaml", tmp_path / "again", **settings) == 0
    assert train("reader.yaml", tmp_path / "leak", **settings | {"data.validation_tasks": ["one"]}) == 2
    assert "never sees" in capsys.readouterr().err


def test_a_bank_holds_the_features_that_inference_computes(task_folder, tmp_path):
    task, recipe = TaskData.load(task_folder("one")), banks.BankRecipe("tiny", shots=2, rows=12)
    bank = banks.cached_bank(task, recipe, tmp_path, "tiny", wrap)
    shown, others = banks._sample(task, recipe)
    assert not any(text in shown.texts for text in others.texts)
    model = wrap(aggregator="reader").fit(shown.texts, shown.labels, **task.fit_options)
    assert list(model.classes_[bank.targets[~bank.shown]]) == others.labels
    with torch.no_grad():
        probabilities = model.state_.head.logits(bank.features[~bank.shown]).softmax(-1)
    assert_allclose(probabilities, model.predict_proba(others.texts), atol=0.02)  # banks are in half precision


@pytest.mark.slow
def test_the_hub_config_names_data_sets_that_reach_the_loader(task_folder, model_folder, tmp_path, monkeypatch):
    asked, stand_in = [], TaskData.load(task_folder("one"))

    def load(source):
        asked.append(source)
        return TaskData(**vars(stand_in) | {"name": f"{source.path} {source.subset}"})

    monkeypatch.setattr(TaskData, "load", load)
    settings = {"data.cache": str(tmp_path / "cache"), "data.recipes": [{"model": str(model_folder), "rows": 12}]}
    settings |= dict.fromkeys(["data.episodes", "data.synthetic_episodes", "data.validation_episodes"], 2)
    assert train("reader_hub.yaml", tmp_path / "out", keep="last", **settings) == 0
    named = yaml.safe_load((CONFIGS / "reader_hub.yaml").read_text())["data"]["init_args"]
    assert asked == [TaskSource(**source) for source in named["train_tasks"] + named["validation_tasks"]]


def test_the_fixed_weighting_is_the_best_one():
    episodes = [sample_episode(READER.views, synthetic_bank(str(n)), str(n)) for n in range(30)]
    start, free = torch.ones(len(READER.views)), torch.arange(len(READER.views)) > 0
    best = best_fixed_weights(episodes, start, free)
    assert best[0] == 1

    def loss(weights):
        return sum(
            cross_entropy(episode.query_scores @ weights - episode.size_bias, episode.query_targets)
            for episode in episodes
        )

    steps = 0.05 * torch.eye(len(best))[episodes[0].query_scores.std((0, 1)) > 0.05][1:]  # of the views that apply
    assert len(steps) > 12
    assert all(loss(best) < loss(best + step) for step in torch.cat([steps, -steps]))


def test_fine_tuning_on_one_file_starts_from_the_shipped_reader_and_keeps_the_task(
    labelled_file, model_folder, tmp_path
):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.instruction": "Sort it."}
    settings |= {"data.cache": str(tmp_path / "cache"), "data.episodes": 16, "data.validation_episodes": 4}
    assert train("finetune", tmp_path, **settings, keep="last") == 0
    model = AutoBatchICL.from_pretrained(tmp_path / "model").fit(TEXTS, LABELS)
    assert model.prompts("Hi")["zero_shot"].startswith("Sort it.")
    tuned, shipped = model.aggregator_.state_dict(), ReaderAggregator.from_pretrained().state_dict()
    assert 0 < max((tuned[name] - shipped[name]).abs().max() for name in shipped) < 0.05


@pytest.fixture(scope="module")
def harmful_run(model_folder, tmp_path_factory):
    """Fine-tune with awkward wording and far too high a learning rate. Return the model's folder and the output."""
    folder = tmp_path_factory.mktemp("harmful")
    rows = [{"text": f"{n} {TEXTS[n % 7]}", "label": LABELS[n % 7]} for n in range(70)]
    pd.DataFrame(rows).to_csv(folder / "labelled.csv", index=False)
    data = {"file": str(folder / "labelled.csv"), "cache": str(folder / "cache"), "episodes": 8} | WORDING
    settings = {f"data.{name}": value for name, value in data.items()} | {"model.base_model": str(model_folder)}
    settings |= {"model.learning_rate": 30.0, "trainer.accumulate_grad_batches": 1}
    with redirect_stdout(StringIO()) as output:
        assert train("finetune", folder, **settings) == 0
    return folder / "model", output.getvalue()


def test_wording_on_the_command_line_stays_text(harmful_run):
    model, _ = harmful_run
    assert json.loads((model / "batchicl_config.json").read_bytes())["task"].items() >= WORDING.items()


def test_the_start_competes_for_best(harmful_run):
    model, output = harmful_run
    assert "the start won" in output
    torch.testing.assert_close(
        ReaderAggregator.from_pretrained(model).state_dict(), READER.state_dict(), rtol=0, atol=0
    )


@pytest.fixture
def finetune(tmp_path, model_folder, labelled_file):
    settings = {
        "model.base_model": str(shutil.copytree(model_folder, tmp_path / "lm")),
        "data.file": str(labelled_file),
    }
    settings |= {"data.cache": str(tmp_path / "cache"), "data.episodes": 8, "data.validation_episodes": 4}
    return lambda **more: train("finetune", tmp_path / "run", **settings | more)


@pytest.mark.slow
def test_a_changed_lm_gets_new_latents_and_does_not_resume(finetune, tmp_path, monkeypatch):
    def counts():
        assert finetune() == 0
        shutil.rmtree(tmp_path / "run/model")  # which another run would refuse to replace
        return len(list((tmp_path / "cache").iterdir())), len(list((tmp_path / "run/checkpoints").iterdir()))

    assert counts() == counts() == (1, 1)
    retrained = tiny_model()
    retrained.model.embed_tokens.weight.data[77, 3] += 1
    retrained.save_pretrained(tmp_path / "lm")
    assert counts() == (2, 2)
    tiny_tokenizer(bos=True).save_pretrained(tmp_path / "lm")
    assert counts() == (3, 3)
    monkeypatch.setattr("batchicl.wrappers.model.loading.best_dtype", lambda *_: torch.float16)
    assert counts() == (4, 4)


@pytest.mark.slow
def test_a_truncated_cache_is_rebuilt_and_a_truncated_checkpoint_is_named(finetune, tmp_path, capsys):
    assert finetune() == 0
    for pattern, status in (("cache/*", 0), ("run/checkpoints/*/last.ckpt", 2)):
        path = next(tmp_path.glob(pattern))
        whole = path.read_bytes()
        path.write_bytes(whole[:-100])
        assert finetune() == status
        assert (path.read_bytes() == whole) == (status == 0)
    assert "last.ckpt is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("count", [9, 60])
def test_frozen_training_gives_the_logits_that_prediction_gives(count):
    texts, labels = [f"{n} {TEXTS[n % 7]}" for n in range(count)], ["rare"] + ["a", "b", "b"] * count
    model = wrap(aggregator="reader").fit(texts, labels[:count])
    fit, state = model._predictor, model.state_
    with torch.no_grad():
        queries = state.head.probes.score(state.featuriser.of_queries(fit.lm, [Query((text,)) for text in QUERIES]))
        targets = fit.examples.targets[list(balanced_turns(fit.examples))]
        logits, _ = ReaderModule(start_from="shipped")(Episode(state.loo_scores, targets, queries, None))
    assert_allclose(logits.softmax(-1), model.predict_proba(QUERIES), atol=1e-4)


@pytest.mark.parametrize("setting", [{"model.options": {"width": "wide"}}, {"model.options": {"speed": 1}}])
def test_a_bad_option_is_no_traceback(finetune, setting, capsys):
    assert finetune(**setting) == 2
    assert "error: A setting of the model is wrong" in capsys.readouterr().err


def test_training_for_pairs_leaves_the_answers_to_single_texts_as_they_were():
    torch.manual_seed(0)
    module = ReaderModule(start_from="shipped", only_optional_views=True)
    shape, targets = (3, len(READER.views)), torch.arange(6) % 3
    pairs = Episode(torch.randn(6, *shape), targets, torch.randn(6, *shape), targets)
    applies = torch.tensor(
        [view.name not in ("relation", "centroid") and "encoder" not in repr(view) for view in READER.views]
    )
    single = Episode(pairs[0] * applies, targets, pairs[2] * applies, targets)
    before = [module(episode)[0].detach() for episode in (single, pairs)]
    cross_entropy(*module(pairs)).backward()
    module.on_after_backward()
    torch.optim.Adam(module.parameters(), 0.1).step()
    assert_allclose(module(single)[0].detach(), before[0], atol=1e-5)
    assert (module(pairs)[0] - before[1]).abs().max() > 0.1
