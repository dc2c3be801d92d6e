"""An aggregator of the user's own is saved with its code, and with nothing else of the file that defines it."""

import importlib
import json
import pickle
import re
import sys
import textwrap
import types

import pytest
import torch
from numpy.testing import assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_model, trained_attention, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import Aggregator, MeanAggregator, NearestAggregator, ReaderAggregator, registry
from batchicl.aggregators.base import identity_of
from batchicl.app.cli.main import main
from batchicl.options import DEFAULT_ENCODER, DEFAULT_MODEL
from batchicl.saved.folder import CODE

pytestmark = pytest.mark.filterwarnings("error:The code of", "error:.*may not be the code")

SCRIPT = '''
import logging
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.functional import one_hot

from batchicl.aggregators import Aggregator, register
from batchicl.protocol import Read

HF_TOKEN = "classified token"
texts = ["classified text", "classified too"]
SCALE: float = 2.5 * len(texts)
CONTEXT = "zero_shot"
Pair = tuple[torch.Tensor, torch.Tensor]
log = logging.getLogger(__name__)
os.environ.get("classified side effect")


@dataclass(frozen=True)
class Options:
    depth: float = 0.5
    notes: list = field(default_factory=list)


class State(NamedTuple):
    means: torch.Tensor


@torch.no_grad()
def unit(vectors):
    return F.normalize(vectors)


class Poll(Aggregator):
    """It mixes two opinions."""

    config_class = Options
    kinds = ("classification",)
    contexts = (CONTEXT,)

    def __init__(self, **options):
        super().__init__(**options)
        self.mix = torch.nn.Parameter(torch.tensor([1.0, 0.0]))

    def read(self, lm, queries) -> Pair:
        log.debug("reading")  # it failed on "classified comment"
        output = lm.run(queries, context=CONTEXT, read=Read((int(self.config.depth * lm.depth),)), score=True)
        return unit(output.latents[:, 0, -1]), output.scores

    def fit(self, lm, examples):
        return State(unit((one_hot(examples.targets).T * examples.weights) @ self.read(lm, examples.queries)[0]))

    def forward(self, lm, state, queries):
        latents, scores = self.read(lm, queries)
        return torch.stack([scores, SCALE * latents @ state.means.T], -1) @ self.mix


def train():
    return "classified training"
'''
SMALL = """
import torch
from batchicl.aggregators import Aggregator, register
{before}

class Small(Aggregator):
    def fit(self, lm, examples):
        return {used}

    def forward(self, lm, state, queries):
        return state
{after}
"""


@pytest.fixture
def forget(monkeypatch):
    """`forget()` makes this process a receiver, who has only the built-in classes."""
    usual = dict(registry.REGISTRY)

    def reset():
        monkeypatch.setattr(registry, "REGISTRY", dict(usual))

    reset()
    return reset


@pytest.fixture
def define(tmp_path, monkeypatch, forget):
    (folder := tmp_path / "code").mkdir()
    monkeypatch.syspath_prepend(folder)

    def write(source, name="own_script"):
        (folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


def small(used, before="", after=""):
    return SMALL.format(used=used, before=before, after=after)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def snippet_of(card):
    return textwrap.dedent(re.search(r"(?ms)^    (# This needs|from batchicl).*?new_texts\)$", card)[0])


def trained(module):
    aggregator = module.Poll(depth=0.3)
    aggregator.mix.data = torch.tensor([0.25, 2.0])
    return aggregator


def test_only_the_class_goes_and_it_runs_only_when_trusted(define, forget, model_folder, tmp_path):
    aggregator, saved = trained(define(SCRIPT)), tmp_path / "saved"
    aggregator.save_pretrained(saved, base_model=model_folder)
    assert b"classified" not in everything_in(saved) and b"import os" not in everything_in(saved)
    expected = AutoBatchICL.from_pretrained(model_folder, aggregator).fit(TEXTS, LABELS).predict_proba(QUERIES)
    forget()
    for _ in range(2):  # one trusted load does not vouch for the next
        for loader in (Aggregator, AutoBatchICL):
            with pytest.raises(ValueError, match=f"^[^\n]*{re.escape(str(saved / CODE))}.*trust_remote_code=True"):
                loader.from_pretrained(saved)
        model = AutoBatchICL.from_pretrained(saved, trust_remote_code=True).fit(TEXTS, LABELS)
    assert type(model.aggregator_) is not type(aggregator) and "Poll" not in registry.REGISTRY
    assert_array_equal(model.predict_proba(QUERIES), expected)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(QUERIES), expected)

    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / CODE).read_text() == (saved / CODE).read_text()
    assert "needs the packages: torch" in (tmp_path / "again/README.md").read_text()
    again = AutoBatchICL.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert_array_equal(again.predict_proba(QUERIES), expected)


def test_a_command_runs_the_code_only_with_its_flag(define, forget, model_folder, labelled_file, tmp_path, capsys):
    model = AutoBatchICL.from_pretrained(model_folder, trained(define(SCRIPT))).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path / "saved")
    forget()
    command = ["predict", f"--model={tmp_path / 'saved'}", f"--input={labelled_file}", f"--output={tmp_path}/out.csv"]
    assert main(command) == 2 and "--trust-remote-code" in capsys.readouterr().err
    assert main([*command, "--trust-remote-code"]) == 0


@pytest.mark.parametrize(
    ("before", "used", "expected"),
    [
        ("N = len('classified')\nN += 1", "N", 11),
        ("LIMITS = (1, float('inf'))", "LIMITS", (1, float("inf"))),
        ("ACTS = {'relu': torch.relu}", "ACTS['relu']", torch.relu),
        ("W = torch.tensor([1.0, 2.0])", "W.tolist()", [1.0, 2.0]),
        ("from collections import namedtuple\nP = namedtuple('P', 'a b')", "P(1, 2).b", 2),
        ("from math import *", "floor(2.5)", 2),
        ("twice = lambda x: 2 * x", "[twice(n) for n in (1, 2)]", [2, 4]),
        ("if True:\n    def f():\n        return '''a\n    b'''", "f()", "a\n    b"),
        ("def f(): return 'classified'\ndef f(): return 2", "f()", 2),
        ("import enum\nclass E(enum.Enum):\n    A = 1", "E.A.value", 1),
        ("class A:\n    @property\n    def b(self): return B.n\nclass B(A):\n    n = 3", "B().b", 3),
        ("from own_helpers import triple as thrice", "thrice(2)", 6),
    ],
)
def test_what_a_class_uses_goes_with_it(define, forget, tmp_path, before, used, expected):
    define("K = 3\nNOTE = 'classified'\ndef triple(x): return K * x", "own_helpers")
    define(small(used, before)).Small().save_pretrained(tmp_path / "saved")
    forget()
    assert Aggregator.from_pretrained(tmp_path / "saved", trust_remote_code=True).fit(None, None) == expected
    assert b"classified" not in everything_in(tmp_path / "saved")


@pytest.mark.parametrize(
    ("before", "used", "after", "reason"),
    [
        ("PROMPT = 'A classified text.'", "PROMPT", "", "variable PROMPT"),
        ("THINGS = ['classified']", "THINGS", "", "variable THINGS"),
        ("API_KEY = 'classified'", "API_KEY", "", "variable API_KEY"),
        ("thing = 'classified'", "thing", "", "variable thing"),
        ("SEEN = {}", "SEEN", "SEEN['classified'] = 1", "variable SEEN"),
        ("MEANS = torch.randn(3)", "MEANS", "", "variable MEANS"),
        ("MEANS = list(range(100))", "MEANS", "", "variable MEANS"),
        ("first, second = 'classified', 1", "first", "", "variable first"),
        ("NOTE = 'A classified text.'\ndef f(note=NOTE): return 1", "f()", "", "variable NOTE"),
        ("", f"'hf_classified{'x' * 24}'", "", "access token"),
        ("import own_helpers", "own_helpers", "", "module own_helpers"),
        ("def f():\n    import own_helpers", "f()", "", "module own_helpers"),
        ("", "1", "Small.fit = lambda self, lm, examples: 2", "not what is running"),
        ("N = 1\ndef f(n=N): return n", "f()", "N = 2", "not what is running"),
    ],
)
def test_code_that_cannot_go_safely_is_left_out(define, forget, tmp_path, before, used, after, reason):
    define("", "own_helpers")
    cls, saved = define(small(used, before, after)).Small, tmp_path / "saved"
    with pytest.warns(UserWarning, match=f"code of Small was left out.*{reason}"):
        cls().save_pretrained(saved)
    assert not (saved / CODE).exists() and b"classified" not in everything_in(saved)
    assert "Get the class from its author" in (saved / "README.md").read_text()
    assert type(Aggregator.from_pretrained(saved)) is cls
    forget()
    with pytest.raises(ValueError, match="unknown aggregator 'Small'"):
        Aggregator.from_pretrained(saved, trust_remote_code=True)
    assert type(cls.from_pretrained(saved)) is cls


def test_an_edit_of_the_file_after_its_import_is_not_saved(define, tmp_path):
    cls = define(small("1 + len('a')")).Small
    define(small("'edited since'"))
    cls().save_pretrained(tmp_path / "saved")
    assert "1 + len('a')" in (tmp_path / "saved" / CODE).read_text()


def test_a_notebooks_latest_cells_are_saved(forget, monkeypatch, tmp_path):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cells = ["texts = ['classified']\ndef f(): return 1", small("f()"), "def f(): return 2"]
    for cell in cells:
        exec(cell, vars(notebook))
    notebook._ih = ["", *cells, "a typo ("]
    notebook.Small().save_pretrained(tmp_path)
    forget()
    assert Aggregator.from_pretrained(tmp_path, trust_remote_code=True).fit(None, None) == 2
    assert b"classified" not in everything_in(tmp_path)


def test_two_saves_may_share_a_name_and_neither_displaces_a_known_class(define, forget, tmp_path):
    modules = []
    for number in (1, 2):
        source = small(number).replace("class Small", "@register('small')\nclass Small")
        modules.append(define(source, f"own_{number}"))
        modules[-1].Small().save_pretrained(tmp_path / str(number))
        forget()
    first, second = (Aggregator.from_pretrained(tmp_path / name, trust_remote_code=True) for name in "12")
    assert (first.fit(None, None), second.fit(None, None)) == (1, 2) and identity_of(first) != identity_of(second)
    assert "small" not in registry.REGISTRY

    registry.register("small")(modules[0].Small)
    assert type(Aggregator.from_pretrained(tmp_path / "1")) is modules[0].Small
    with pytest.warns(UserWarning, match="may not be the code"):
        assert type(Aggregator.from_pretrained(tmp_path / "2", trust_remote_code=True)) is modules[0].Small


def test_the_checksum_covers_the_code(define, forget, tmp_path):
    define(small(1)).Small().save_pretrained(saved := tmp_path / "saved")
    forget()
    code = (saved / CODE).read_bytes()
    (saved / CODE).write_bytes(code.replace(b"\n", b"\r\n"))  # as git may
    assert Aggregator.from_pretrained(saved, trust_remote_code=True).fit(None, None) == 1
    (saved / CODE).write_bytes(code + b"raise SystemExit")
    with pytest.raises(ValueError, match="checksum"):
        Aggregator.from_pretrained(saved, trust_remote_code=True)


def test_include_code_false_also_removes_earlier_code(define, tmp_path):
    aggregator, saved = define(small(1)).Small(), tmp_path / "saved"
    aggregator.save_pretrained(saved)
    assert (saved / CODE).exists()
    aggregator.save_pretrained(saved, include_code=False)
    assert not (saved / CODE).exists() and "trust_remote_code" not in (saved / "README.md").read_text()
    for include_code in (True, False):
        wrap(aggregator=aggregator).save_pretrained(tmp_path / "model", include_code=include_code)
        assert (tmp_path / "model" / CODE).exists() == include_code


def test_which_lm_an_aggregator_names(define, model_folder, tmp_path):
    def config_of(aggregator, **options):
        aggregator.save_pretrained(tmp_path / "saved", **options)
        return json.loads((tmp_path / "saved/batchicl_config.json").read_text())

    assert config_of(MeanAggregator())["base_model"]["name"] == DEFAULT_MODEL
    assert config_of(ReaderAggregator.default())["default_encoder"]["name"] == DEFAULT_ENCODER
    unbound = trained(define(SCRIPT))
    with pytest.raises(ValueError, match="Name that LM with base_model="):
        config_of(unbound)
    with pytest.raises(FileNotFoundError, match="no folder"):
        config_of(unbound, base_model="/gone/away")
    assert config_of(unbound, base_model="team/base")["base_model"]["name"] == "team/base"
    bound = Aggregator.from_pretrained(tmp_path / "saved")
    assert config_of(bound)["base_model"]["name"] == "team/base"
    with pytest.raises(ValueError, match="belong to 'team/base'"):
        config_of(bound, base_model="team/other")

    AutoBatchICL.from_pretrained(model_folder, unbound).save_pretrained(tmp_path / "model")
    config_of(Aggregator.from_pretrained(tmp_path / "model"), base_model="team/base")
    with pytest.raises(ValueError, match="another base model, 'team/base'"):
        wrap(tiny_model(num_hidden_layers=3), Aggregator.from_pretrained(tmp_path / "saved"))


def test_an_aggregator_does_not_replace_a_fitted_model(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, trained_attention()).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds a whole model"):
        model.aggregator_.save_pretrained(tmp_path, base_model=model_folder)
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path).predict(QUERIES), model.predict(QUERIES))


def test_the_card_shows_a_kind_that_the_aggregator_serves(model_folder, tmp_path):
    NearestAggregator().save_pretrained(tmp_path, base_model=model_folder)
    snippet = snippet_of((tmp_path / "README.md").read_text()).replace("path/to/this/folder", str(tmp_path))
    exec(snippet, names := {"texts": TEXTS, "labels": LABELS, "new_texts": QUERIES[:1]})
    assert names["model"].predictor_.task.kind.name == "generation"


PUSH = """
if __name__ == "__main__":
    from tiny import LABELS, QUERIES, TEXTS
    from batchicl import AutoBatchICL

    aggregator = Poll(depth=0.3)
    aggregator.mix.data = torch.tensor([0.25, 2.0])
    aggregator.push_to_hub("team/poll", base_model="team/base")
    model = AutoBatchICL.from_pretrained("team/base", aggregator, encoder=False).fit(TEXTS, LABELS)
    model.push_to_hub("team/whole")
    print(model.predict_proba(QUERIES).tolist())
"""
RECEIVE = """
import pytest
from tiny import LABELS as labels, QUERIES as new_texts, TEXTS as texts
from batchicl.aggregators import Aggregator
with pytest.raises(ValueError, match="Read it at http://127.0.0.1.*/team/poll/.*/batchicl_aggregator.py"):
    Aggregator.from_pretrained("team/poll")
"""


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [True, False], ids=["script", "python -c"])
def test_the_cards_snippet_runs_for_the_receiver(hub, model_folder, tmp_path, as_file):
    hub.serve_folder("team/base", model_folder)
    (script := tmp_path / "script.py").write_text(SCRIPT + PUSH)
    sender = hub.python(script if as_file else SCRIPT + PUSH)
    assert "was left out" not in sender.stderr
    script.unlink()
    assert b"classified" not in hub.received and not any(text.encode() in hub.received for text in TEXTS)
    assert hub.private == {"team/poll", "team/whole"} and len(hub.history["team/poll"]) == 2  # empty, then one commit

    hub.home = tmp_path / "receiver"
    code = RECEIVE
    for repo in ("team/poll", "team/whole"):
        card = hub.files(repo)["README.md"].decode()
        assert "needs code that is not part of batchicl" in card
        code += f"{snippet_of(card)}\nprint(model.predict_proba(new_texts).tolist())\n"
    assert hub.python(code + "model.aggregator_.push_to_hub('other/poll')").stdout == sender.stdout * 2
    assert hub.files("other/poll")[CODE] == hub.files("team/poll")[CODE]
