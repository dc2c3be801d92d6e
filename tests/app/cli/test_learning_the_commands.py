"""What a newcomer meets first: the help, the columns, and an aggregator of their own."""

import re

import pandas as pd
import pytest
from tiny import LABELS, QUERIES, TEXTS

from batchicl.aggregators import registry
from batchicl.app.cli.main import COMMANDS, main
from batchicl.wrappers.model import loading

LAST_CLASS = """
from batchicl.aggregators import Aggregator, register

@register("last_class")
class Last(Aggregator):
    def fit(self, lm, examples):
        return examples.weights.new_tensor([0, 0, 0, 9])

    def forward(self, lm, state, queries):
        return state.expand(len(queries), -1)
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_at_most_a_dozen_flags(name, capsys):
    def flags(asked):
        with pytest.raises(SystemExit):
            main([name, asked])
        out = capsys.readouterr().out
        assert f"example:\n  batchicl {name} " in out
        return set(re.findall(r"(?m)^  (--[\w-]+)", out))

    assert len(flags("--help")) <= 12 and flags("--help") <= flags("--help-all")
    assert set(re.findall(r"--[\w-]+", COMMANDS[name].example)) <= flags("--help")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"note": TEXTS[::-1], "said": TEXTS, "label": LABELS}).to_csv("examples.csv", index=False)
    pd.DataFrame({"note": "x", "said": [TEXTS[0], *QUERIES]}).to_csv("input.csv", index=False)


def test_a_saved_model_remembers_its_text_column(files, model_folder):
    assert main(["fit", f"--model={model_folder}", "--examples=examples.csv", "--text-column=said", "--save=m"]) == 0
    assert main(["predict", "--model=m", "--input=input.csv", "--output=out.csv"]) == 0
    answers = pd.read_csv("out.csv")
    assert answers.prediction[0] == LABELS[0] and answers.confidence.nunique() > 2


def test_a_wrong_column_is_named_before_the_lm_loads(files, model_folder, monkeypatch, capsys):
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("loaded"))
    assert main(["fit", f"--model={model_folder}", "--examples=examples.csv", "--text-column=body", "--save=m"]) == 2
    assert re.search("body.*said", capsys.readouterr().err)


def test_an_aggregator_is_named_by_its_module_and_class(files, model_folder, tmp_path, monkeypatch):
    (tmp_path / "my_own.py").write_text(LAST_CLASS)
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))
    flags = [f"--model={model_folder}", "--text-column=said", "--examples=examples.csv"]
    assert main(["predict", *flags, "--aggregator=my_own:Last", "--input=input.csv", "--output=out.csv"]) == 0
    assert set(pd.read_csv("out.csv").prediction.dropna()) == {max(LABELS)}
