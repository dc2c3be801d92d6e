import json
import os
import string
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from hub import StandInHub
from hypothesis import HealthCheck, settings
from tiny import LABELS, TEXTS, USUAL_MODELS, tiny_model, tiny_tokenizer
from transformers import BertConfig, BertModel, BertTokenizer

settings.register_profile(
    "quick", derandomize=True, max_examples=6, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` calls home even for a local folder
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture
def lm():
    model = tiny_model()
    USUAL_MODELS.add(model)
    return model


@pytest.fixture
def inputs_of():
    """`with inputs_of(lm) as calls` lists the input ids of each forward pass."""

    @contextmanager
    def record(lm):
        calls = []
        with lm.get_input_embeddings().register_forward_pre_hook(lambda module, args: calls.append(args[0])):
            yield calls

    return record


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    """A random BERT, which sentence-transformers pools by the mean."""
    folder, letters = tmp_path_factory.mktemp("encoder"), string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        BertModel(BertConfig(vocab_size=len(pieces), initializer_range=0.3, **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture
def task_folder(tmp_path):
    """Writes a small task folder. Its training rows include every test text."""

    def write(name, kind="classification"):
        folder = tmp_path / name
        folder.mkdir()
        rows = [{"text": f"{n} {TEXTS[n % 7]}", "label": LABELS[n % 7]} for n in range(70)]
        (folder / "task.json").write_text(json.dumps({"kind": kind, "instruction": f"Do {name}."}))
        for split, part in (("train", rows), ("test", rows[:10])):
            (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
        return folder

    return write


@pytest.fixture
def labelled_file(tmp_path):
    rows = [{"text": f"{n} {TEXTS[n % 7]}", "label": LABELS[n % 7]} for n in range(70)]
    pd.DataFrame(rows).to_csv(tmp_path / "labelled.csv", index=False)
    return tmp_path / "labelled.csv"


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub_home") as server:
        yield server


@pytest.fixture(autouse=True)
def assets(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's own cache of features and jobs."""
    folder = tmp_path_factory.getbasetemp() / "assets"
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
