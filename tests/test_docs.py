"""The Python in the docs runs, with a tiny model in place of each real one."""

import re
from pathlib import Path

import pytest
from tiny import tiny_model, tiny_tokenizer

from batchicl.aggregators import base
from batchicl.wrappers import loading

ROOT = Path(__file__).parents[1]
ORIGIN = {"name": "tiny/base", "revision": None}
PAGES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in ROOT.glob("docs/*.md")}
PAGES["README.md"] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
PAGES["demo.py"] = [(ROOT / "examples/demo.py").read_text()]


@pytest.mark.parametrize("page", sorted(name for name, blocks in PAGES.items() if blocks))
def test_the_code_runs_and_prints(page, monkeypatch, capsys):
    monkeypatch.setattr(
        loading, "load", lambda *_, **__: loading.Loaded(tiny_model(num_hidden_layers=24), tiny_tokenizer(), ORIGIN)
    )
    monkeypatch.setattr(base, "REGISTRY", {name: cls for name, cls in base.REGISTRY.items() if name != "vote"})
    exec("\n".join(PAGES[page]), {"__file__": str(ROOT / "examples" / page), "__name__": "docs"})
    assert capsys.readouterr().out
