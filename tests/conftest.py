import os
from contextlib import contextmanager

import pytest
import torch
from hypothesis import HealthCheck, settings
from tiny import tiny_model, tiny_tokenizer

settings.register_profile(
    "quick", derandomize=True, max_examples=6, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture
def lm():
    return tiny_model()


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
