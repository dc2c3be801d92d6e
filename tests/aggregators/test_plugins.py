"""Aggregators of other packages, found through their entry points."""

import json
import sys

import pytest
from numpy.testing import assert_array_equal
from tiny import LABELS, QUERIES, TEXTS

from batchicl import AutoBatchICL
from batchicl.aggregators.registry import REGISTRY
from batchicl.app.cli.main import main

PLUGIN = """
from batchicl.aggregators import Aggregator

class Echo(Aggregator):
    def fit(self, lm, examples):
        return None

    def forward(self, lm, state, queries):
        return lm.run(queries, context="zero_shot", score=True).scores
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(entries):
        (metadata := tmp_path / "site/echo-1.0.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: echo\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[batchicl.aggregators]\n{entries}\n")
        for name in ("echo_plugin", "not_listed"):
            (metadata.parent / f"{name}.py").write_text(PLUGIN)
        monkeypatch.syspath_prepend(metadata.parent)

    yield write
    REGISTRY.pop("echo", None)
    sys.modules.pop("echo_plugin", None)


def test_it_predicts_evaluates_saves_and_loads(install, model_folder, labelled_file, tmp_path, capsys):
    install("echo = echo_plugin:Echo")
    files = ["--examples", str(labelled_file), "--input", str(labelled_file), "--output", str(tmp_path / "out.csv")]
    assert main(["predict", "--model", str(model_folder), "--aggregator", "echo", *files]) == 0
    sizes = ["--shots", "1", "--draws", "1", "--rows", "4", "--output", str(tmp_path / "report")]
    assert main(["evaluate", str(labelled_file), "--model", str(model_folder), "--methods", "echo", *sizes]) == 0
    assert "| echo" in capsys.readouterr().out
    model = AutoBatchICL.from_pretrained(model_folder, "echo").fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path / "saved")
    loaded = AutoBatchICL.from_pretrained(tmp_path / "saved")
    assert type(loaded.aggregator_).__name__ == "Echo"
    assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))


def test_an_installed_class_is_named_and_not_copied(install, model_folder, tmp_path):
    install("echo = echo_plugin:Echo")
    AutoBatchICL.from_pretrained(model_folder, "echo").save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*.py"))
    card = (tmp_path / "saved/README.md").read_text()
    assert "needs the packages: echo" in card and "aggregator='echo_plugin:Echo'" in card
    del REGISTRY["echo"]
    with pytest.raises(ValueError, match=r"needs the packages \['echo'\]"):
        AutoBatchICL.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert type(AutoBatchICL.from_pretrained(tmp_path / "saved", "echo_plugin:Echo").aggregator).__name__ == "Echo"


def test_a_broken_one_is_skipped_and_a_saved_name_imports_nothing(install, model_folder, tmp_path):
    install("broken = missing_module:Echo\nmean = echo_plugin:Echo")
    with pytest.warns(UserWarning, match="Skipping the aggregator") as caught:
        model = AutoBatchICL.from_pretrained(model_folder, "mean").fit(TEXTS, LABELS)
    assert (len(caught), type(model.aggregator_).__name__) == (2, "MeanAggregator")
    model.save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved/batchicl_config.json"
    for name in ("not_listed", "not_listed:Echo", "not_listed.Echo"):
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {"aggregator": config["aggregator"] | {"name": name}}))
        with pytest.raises(ValueError, match="unknown aggregator"):
            AutoBatchICL.from_pretrained(tmp_path / "saved")
    assert "not_listed" not in sys.modules
