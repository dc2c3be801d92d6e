"""The Python in the docs runs, with a tiny model in place of each real one."""

import re
from pathlib import Path

import pytest
from tiny import tiny_model, tiny_tokenizer

from batchicl.aggregators import base
from batchicl.location import Location
from batchicl.wrappers import loading

ROOT = Path(__file__).parents[1]
ORIGIN = Location("tiny/base")
PAGES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    for page in [*ROOT.glob("docs/*.md"), ROOT / "README.md"]
}
PAGES["demo.py"] = (ROOT / "examples/demo.py").read_text()
SHARING = PAGES.pop("tutorial-sharing.md")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", sorted(name for name, code in PAGES.items() if code))
def test_the_code_runs_and_prints(page, clone, monkeypatch, capsys):
    monkeypatch.setattr(
        loading, "load", lambda *_, **__: loading.Loaded(tiny_model(num_hidden_layers=24), tiny_tokenizer(), ORIGIN)
    )
    monkeypatch.delitem(base.REGISTRY, "vote", raising=False)
    try:
        exec(PAGES[page], {"__file__": str(ROOT / "examples" / page), "__name__": __name__})
    finally:
        base.REGISTRY.pop("vote", None)
    assert capsys.readouterr().out


def test_the_sharing_tutorial_ends_with_the_same_answers(clone, hub, model_folder):
    hub.serve_folder("HuggingFaceTB/SmolLM2-360M", model_folder)
    assert "The same answers: True" in hub.python(SHARING, clone).stdout
    assert "batchicl_aggregator.safetensors" in hub.files("your-name/ticket-reader")
