"""A config builds the classes that it names, and those work under any Lightning trainer."""

import pytest
import torch
import yaml
from lightning import Trainer
from training import CONFIGS, arguments, train

from batchicl.train import AdapterData, AdapterModule, FineTuningData, FineTuningModule, LMModule, TextEpisodes
from batchicl.train.config import TrainingCLI
from batchicl.train.on_latents.banks import BankRecipe
from batchicl.train.through_lm.data import TextEpisode
from batchicl.train.through_lm.row_batches import RowBatch

pytestmark = pytest.mark.filterwarnings("ignore:.*(args parameter|tensorboardX|treespec)")
ADAPTER = {"aggregator": "reader", "start_from": "shipped", "lora": {"r": 2}, "dtype": "float32"}


def fit(module, data):
    """Train for one epoch under a plain trainer, and say whether any weight has changed."""
    start = module.trained_state()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, enable_checkpointing=False, **quiet)
    trainer.fit(module, data)
    return any(not torch.equal(start[name], weight) for name, weight in module.trained_state().items())


@pytest.mark.parametrize("config", ["lora", "finetune"])
def test_a_config_builds_the_classes_that_it_names(config, model_folder, labelled_file, tmp_path):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file)}
    cli = TrainingCLI(arguments(config, tmp_path, **settings)[1:])
    named = yaml.safe_load((CONFIGS / f"{config}.yaml").read_text())
    assert type(cli.model).__name__ == named["model"]["class_path"]
    assert type(cli.datamodule).__name__ == named["data"]["class_path"]


def test_a_module_refuses_data_of_another_class(labelled_file, tmp_path, capsys):
    config = {"model": {"class_path": "ReaderModule"}, "data": {"class_path": "TextEpisodes"}}
    (tmp_path / "mixed.yaml").write_text(yaml.safe_dump(config))
    assert train(str(tmp_path / "mixed.yaml"), tmp_path, **{"data.file": str(labelled_file)}) == 2
    assert "ReaderModule trains on LatentEpisodes, not TextEpisodes" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module_class", "changes", "data_class", "shots", "batch_class"),
    [
        (LMModule, {}, TextEpisodes, None, TextEpisode),
        (AdapterModule, {}, AdapterData, None, RowBatch),
        (AdapterModule, {}, AdapterData, (1, 1), TextEpisode),
        (AdapterModule, {"aggregator": "mean", "start_from": None}, AdapterData, None, TextEpisode),
    ],
)
def test_an_adapter_trains_under_a_plain_trainer(
    module_class, changes, data_class, shots, batch_class, model_folder, labelled_file, tmp_path
):
    module = module_class(base_model=str(model_folder), **ADAPTER | changes)
    data = data_class(file=str(labelled_file), shots=shots, episodes=2, validation_episodes=1, queries=2, max_classes=2)
    assert fit(module, data)
    assert type(next(iter(data.train_dataloader()))) is batch_class
    assert "accuracy" in module.finish()
    module.to_model().save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipes", [False, True])
def test_the_reader_is_tuned_under_a_plain_trainer(recipes, model_folder, labelled_file, tmp_path):
    module = FineTuningModule(base_model=str(model_folder), start_from="shipped")
    sizes = {"episodes": 2, "validation_episodes": 2, "recipes": [BankRecipe(shots=2, rows=12)] if recipes else []}
    data = FineTuningData(file=str(labelled_file), cache=str(tmp_path / "cache"), **sizes)
    assert fit(module, data)
    assert len(module.finish()["accuracy"]) == (2 if recipes else len(data.split.test))
    assert (module.aggregator.config.prior == "examples") != recipes
