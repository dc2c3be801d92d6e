"""The Python in the docs runs, with a tiny model in place of each real one."""

import dataclasses
import doctest
import inspect
import re
import runpy
import shlex
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from tiny import coded, tiny_model, tiny_tokenizer

from batchicl import AutoBatchICL, BatchICLClassifier, analysis
from batchicl.aggregators import registry
from batchicl.app.cli.main import main
from batchicl.options import LoadOptions
from batchicl.utils.location import Location
from batchicl.wrappers.model import loading

ROOT = Path(__file__).parents[1]
ORIGIN = Location("tiny/base")
PAGES = {
    page.relative_to(ROOT).as_posix(): "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    for page in [*ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
}
PAGES["demo.py"] = (ROOT / "examples/demo.py").read_text()
# These pages push to the Hub, so tests of their own run them against a stand-in.
SHARING = PAGES.pop("docs/library/train.md")
TUTORIAL = PAGES.pop("docs/library/tutorial.md")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def printed_by(page):
    lines = []
    names = {"__file__": str(ROOT / "examples" / page), "__name__": __name__}
    try:
        exec(PAGES[page], names | {"print": lambda *parts: lines.append(" ".join(map(str, parts)))})
    finally:
        registry.REGISTRY.pop("vote", None)
    return lines


@pytest.mark.parametrize("page", sorted(name for name, code in PAGES.items() if code))
@pytest.mark.slow
def test_the_code_runs_and_prints_real_values(page, clone, monkeypatch):
    monkeypatch.setattr(
        loading, "load", lambda *_, **__: loading.Loaded(tiny_model(num_hidden_layers=24), tiny_tokenizer(), ORIGIN)
    )
    monkeypatch.setattr("batchicl.train.run.has_improved", lambda *_: True)  # a random LM has nothing to teach
    monkeypatch.delitem(registry.REGISTRY, "vote", raising=False)
    lines = printed_by(page)
    assert len(lines) >= PAGES[page].count("print(") > 0
    assert not re.search(r"\b(nan|inf|None)\b|\[\]", "\n".join(lines))


@pytest.mark.parametrize(
    ("page", "pattern"), [("README.md", r"\)  # (\[.*)"), ("docs/library/tutorial.md", r"(?s)```text\n(.*?)\n```")]
)
@pytest.mark.slow
def test_on_a_real_model_the_first_example_prints_what_the_page_shows(page, pattern, monkeypatch):
    text = (ROOT / page).read_text()
    monkeypatch.setitem(PAGES, page, re.search(r"```python\n(.*?)```", text, re.S)[1].replace("360M", "135M"))
    assert "\n".join(printed_by(page)).startswith(re.search(pattern, text)[1])


@pytest.mark.slow
def test_on_a_real_model_the_readmes_json_example_gives_what_it_shows():
    first, second = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(first.partition("print(")[0] + second, names := {})
    assert second.rstrip().endswith(f"# {names['orders']}")


@pytest.mark.slow
def test_on_a_real_model_the_routing_command_meets_its_precision_target(clone):
    page = (ROOT / "docs/app/answer-only-when-sure.md").read_text()
    command = re.search(r"```bash\nbatchicl (.*?)```", page, re.S)[1]
    assert main([*shlex.split(command.replace("\\\n", "")), "--model=HuggingFaceTB/SmolLM2-135M"]) == 0
    routed = pd.read_csv("routed.csv").prediction
    truth = ["billing", "shipping", "technical", "account", None] * 4
    right = [label == own for label, own in zip(routed, truth, strict=True) if isinstance(label, str)]
    assert 8 <= len(right) < 20 and sum(right) >= 0.9 * len(right)


def test_the_api_reference_is_fresh():
    assert (ROOT / "docs/api.md").read_text() == runpy.run_path(str(ROOT / "docs/write_api.py"))["page"](), "make docs"


@pytest.mark.slow
def test_the_sharing_tutorial_ends_with_the_same_answers(clone, hub, model_folder):
    hub.serve_folder("HuggingFaceTB/SmolLM2-360M", model_folder)
    assert "The same answers: True" in hub.python(SHARING, clone).stdout
    assert "batchicl_aggregator.safetensors" in hub.files("your-name/ticket-reader")


@pytest.mark.slow
def test_the_researchers_tutorial_ends_with_an_aggregator_that_a_receiver_can_run(clone, hub, model_folder):
    hub.serve_folder("HuggingFaceTB/SmolLM2-135M", model_folder)
    (clone / "tutorial.py").write_text(TUTORIAL)
    printed = hub.python(clone / "tutorial.py", clone).stdout
    assert "The same probabilities: True" in printed and "[1.0, 1.0, 1.0, 1.0]" not in printed
    assert all(method in printed for method in ("DepthMix", "mean", "attention", "reader", "prompt"))
    assert b"Loved it" not in hub.received

    receiver = f"""
from batchicl import AutoBatchICL
texts, labels = ["Loved it.", "I fell asleep."], ["positive", "negative"]
wording = {{}}
{TUTORIAL[TUTORIAL.index("theirs =") :]}
print(theirs.aggregator.depth_weights.tolist())"""
    assert hub.python(receiver).stdout.splitlines()[-1] in printed.splitlines()


@pytest.mark.slow
def test_the_notebook_trains_and_pushes_a_model(clone, hub, model_folder):
    notebook = nbformat.read(ROOT / "examples/train_on_a_gpu.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells if "install" not in cell.metadata.get("tags", ()))
    (clone / "batchicl_source").symlink_to(ROOT)  # in place of the cell that clones and installs
    hub.serve_folder("HuggingFaceTB/SmolLM2-360M", model_folder)
    assert "The same answers: True" in hub.python(code, clone).stdout
    assert "batchicl_config.json" in hub.files("your-name/ticket-router")


def documented():
    shown = re.findall(r"(?m)^AutoBatchICL\.(\w+)\(", (ROOT / "docs/api.md").read_text())
    members = [getattr(AutoBatchICL, name) for name in shown]
    functions = [*members, *(getattr(analysis, name) for name in analysis.__all__)]
    return [AutoBatchICL, BatchICLClassifier, *filter(inspect.isroutine, functions)]


@pytest.mark.parametrize("function", documented(), ids=lambda function: function.__name__)
def test_a_public_function_lists_its_arguments_and_its_example_runs(function, clone, monkeypatch):
    monkeypatch.setattr(loading, "load", lambda *_, **__: loading.Loaded(tiny_model(), tiny_tokenizer(), ORIGIN))
    listed = set(re.findall(r"(?m)^    (\w+):", inspect.getdoc(function)))
    taken = set(inspect.signature(function).parameters) - {"self", "model_options"}
    options = {option.name for option in dataclasses.fields(LoadOptions)}
    described_elsewhere = {
        "from_pretrained": options,
        "AutoBatchICL": options,
        "BatchICLClassifier": set(inspect.signature(AutoBatchICL.fit).parameters),
    }
    assert listed <= taken <= listed | described_elsewhere.get(function.__name__, set())
    model, (texts, labels) = AutoBatchICL.from_pretrained("examples", progress=False), coded(48)
    model.fit(*coded(6, start=100))
    names = globals() | {"model": model, "texts": texts, "labels": labels, "lm": model.lm, "tokenizer": model.tokenizer}
    (example,) = doctest.DocTestParser().get_examples(function.__doc__)
    if not example.options.get(doctest.SKIP):
        exec(example.source, names)
