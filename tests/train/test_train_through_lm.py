"""Training on few-shot episodes, by backpropagation through the LM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import LABELS, QUERIES, TEXTS
from training import arguments, train

from batchicl import AutoBatchICL
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.train.through_lm.module import LMModule
from batchicl.wrappers.routes.keyvalues import Store, Stretch

LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
# This callback notes each rank's episodes, and can kill the run.
WATCHER = """
import os, signal
from lightning import Callback

class Watcher(Callback):
    def on_train_batch_start(self, trainer, module, episode, index):
        if os.environ.get("KILL") and (trainer.current_epoch, index) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"rank{trainer.global_rank}.txt", "a") as file:
            print(repr(episode).replace("\\n", ""), file=file)

    def on_train_end(self, trainer, module):
        with open(f"weights{trainer.global_rank}.txt", "w") as file:
            print([weight.tolist() for weight in module.parameters() if weight.requires_grad], file=file)
"""


@pytest.fixture
def settings(model_folder, labelled_file):
    sizes = {"data.episodes": 4, "data.validation_episodes": 2, "data.shots": [2, 2], "data.max_classes": 2}
    return {
        "model.base_model": str(model_folder),
        "data.file": str(labelled_file),
        "data.queries": 2,
        "keep": "last",
        **sizes,
    }


def command(folder, config, settings, **environment):
    """Train in a process of its own, with the watcher."""
    folder.mkdir(exist_ok=True)
    (folder / "watcher.py").write_text(WATCHER)
    flags = arguments(config, folder, **settings, **{"trainer.callbacks+": "watcher.Watcher"})
    environment = os.environ | environment
    return subprocess.run([sys.executable, "-m", "batchicl", *flags], cwd=folder, env=environment, capture_output=True)


def weights(folder):
    return {
        key: value for path in Path(folder, "model").glob("*.safetensors") for key, value in load_file(path).items()
    }


@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_attention_trains_and_its_folder_loads(settings, tmp_path, kind):
    assert train("attention", tmp_path, **settings, **{"data.kind": kind}) == 0
    model = AutoBatchICL.from_pretrained(tmp_path / "model").fit(TEXTS, LABELS)
    assert model.aggregator_.output.weight.any()
    assert len(model.generate(QUERIES, 2) if kind == "generation" else model.predict(QUERIES)) == len(QUERIES)


def test_training_lowers_the_loss_of_what_it_sees(settings):
    torch.manual_seed(0)
    module = LMModule(base_model=settings["model.base_model"], lora=LORA)
    data = TextEpisodes(file=settings["data.file"], shots=(2, 2), max_classes=2)
    episode, optimizer = data.draw(data.train_tasks[0], "", True), torch.optim.Adam(module.parameter_groups())
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(*module(episode)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert not any(text in episode.examples.texts for text in episode.queries.texts)


@pytest.mark.parametrize("aggregator", ["reader", "attention"])
def test_gradients_reach_the_adapter_through_the_examples_caches(settings, aggregator, monkeypatch):
    data = TextEpisodes(file=settings["data.file"], shots=(2, 2), max_classes=2, queries=2)

    def gradient(route):
        torch.manual_seed(0)
        module = LMModule(settings["model.base_model"], aggregator, lora=LORA, dtype="float32")
        module.engine._wanted = route
        torch.nn.functional.cross_entropy(*module(data.draw(data.train_tasks[0], "", True))).backward()
        return torch.cat([weight.grad.flatten() for weight in module.lm.parameters() if weight.requires_grad])

    def detached(span):
        layers = {layer: (k.detach(), v.detach()) for layer, (k, v) in span.store.layers.items()}
        return Stretch(Store(layers, span.store.size), span.slots, span.position)

    uncached = gradient("plain")
    assert (gradient("packed") - uncached).norm() < 1e-3 * uncached.norm()
    monkeypatch.setattr(Stretch, "detached_from_batch", detached)
    assert (gradient("packed") - uncached).norm() > 0.05 * uncached.norm()


@pytest.mark.slow
def test_lora_in_mixed_precision_gives_small_checkpoints_and_a_folder_that_loads(settings, tmp_path):
    assert train("lora", tmp_path, **settings, **{"trainer.precision": "bf16-mixed"}) == 0
    state = torch.load(next(tmp_path.glob("checkpoints/*/last.ckpt")), weights_only=True)["state_dict"]
    assert all("lora_" in key or key.startswith("aggregator.") for key in state)
    model = AutoBatchICL.from_pretrained(tmp_path / "model").fit(TEXTS, LABELS)
    trained = [weight for name, weight in model.lm.named_parameters() if "lora_B" in name]
    assert trained
    assert all(weight.any() for weight in trained)


@pytest.mark.parametrize("config", ["lora", "finetune"])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(settings, tmp_path, config):
    settings |= {"trainer.max_epochs": 4, "keep": "last", "trainer.accumulate_grad_batches": 2}
    del settings["data.shots"]
    if config == "finetune":
        settings = {key: value for key, value in settings.items() if key[5:] not in ("shots", "max_classes", "queries")}
        settings["data.cache"] = str(tmp_path / "cache")
    assert train(config, tmp_path / "whole", **settings) == 0
    assert command(tmp_path / "broken", config, settings, KILL="1").returncode == -9
    assert command(tmp_path / "broken", config, settings).returncode == 0
    assert len((tmp_path / "broken/rank0.txt").read_text().splitlines()) == 16 + 1
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_changed_file_does_not_resume(settings, labelled_file, tmp_path):
    assert train("attention", tmp_path, **settings) == 0
    before = weights(tmp_path)
    labelled_file.write_text(labelled_file.read_text().replace("praise", "thanks"))
    (tmp_path / "model").rename(tmp_path / "first")
    assert train("attention", tmp_path, **settings) == 0
    assert not torch.equal(weights(tmp_path)["output.weight"], before["output.weight"])


@pytest.mark.parametrize(("config", "shots"), [("attention", [2, 2]), ("lora", None)])
@pytest.mark.slow
def test_two_ranks_see_different_episodes_and_agree_on_the_weights(settings, tmp_path, config, shots):
    settings |= {"trainer.devices": 2, "trainer.strategy": "ddp", "model.lora": LORA, "trainer.max_epochs": 2}
    result = command(tmp_path, config, settings | {"data.shots": shots})
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    first, second = ((tmp_path / f"rank{rank}.txt").read_text().splitlines() for rank in (0, 1))
    assert len(first) == len(second) == 4
    assert len({*first, *second}) == 8
    assert (tmp_path / "weights0.txt").read_text() == (tmp_path / "weights1.txt").read_text()
    assert len(AutoBatchICL.from_pretrained(tmp_path / "model").fit(TEXTS, LABELS).predict(QUERIES)) == len(QUERIES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.aggregator": "mean"}, "has no weights"),
        ({"model.lora": {"rank": 2}}, "rank"),
        ({"data.file": None}, "There are no tasks"),
    ],
)
def test_a_run_that_cannot_work_says_why(settings, tmp_path, capsys, change, message):
    assert train("attention", tmp_path, **settings | change) == 2
    assert message in capsys.readouterr().err
