"""Programs and configs written for a release keep working. The files in released/ are never made again."""

import json
import re
from pathlib import Path

import interface
import pytest
import yaml
from tiny import LABELS, QUERIES, TEXTS
from training import train

from batchicl import AutoBatchICL

RELEASED = Path(__file__).with_name("released")
THEN = json.loads((RELEASED / "interface.json").read_text())


def breaks(then, now):
    """What a call that was valid then could run into now."""
    old, new = ({name: (kind, default) for name, kind, default in each} for each in (then, now))
    found = [name for name, (kind, default) in old.items() if name not in new or new[name][0] != kind]
    found += [name for name, (_, default) in old.items() if default and name in new and new[name][1] != default]
    found += [name for name, (kind, default) in new.items() if name not in old and not default and "VAR" not in kind]
    positional = [name for name, (kind, _) in old.items() if "POSITIONAL" in kind]
    return found + [name for name, there in zip(positional, new, strict=False) if name != there]


def test_a_break_is_noticed():
    then = interface.arguments(lambda a, b=1, *, c=2: None)
    assert not breaks(then, interface.arguments(lambda a, b=1, d=0, *, e=0, c=2: None))
    for now in (lambda b, a=1, *, c=2: 0, lambda a, b=1: 0, lambda a, b=2, *, c=2: 0, lambda a, b=1, *, c=2, d: 0):
        assert breaks(then, interface.arguments(now))


def test_every_name_argument_and_flag_is_still_there():
    now = interface.describe()
    for name in ("batchicl.AutoBatchICL.generate", *(name for name in THEN["names"] if name.endswith(".evaluate"))):
        # Left unsaid, it is now at least what it was. The tests of generation hold it to that.
        then = next(own for own in THEN["names"][name] if own[0] == "max_new_tokens")
        now["names"][name] = [[*own[:2], then[2]] if own[0] == then[0] else own for own in now["names"][name]]
    now["flags"]["evaluate --max-new-tokens"]["default"] = "64"
    assert not THEN["names"].keys() - now["names"].keys()
    assert not {name: found for name, then in THEN["names"].items() if (found := breaks(then, now["names"][name]))}
    for flag, then in THEN["flags"].items():
        assert set(then["choices"] or ()) <= set(now["flags"][flag]["choices"] or ()), flag
        assert now["flags"][flag] | {"choices": None} == then | {"choices": None}, flag


def test_every_import_in_the_docs_is_pinned():
    pages = [*RELEASED.parents[1].glob("docs/*.md"), *RELEASED.parents[1].glob("examples/*.py")]
    found = [match for page in pages for match in re.findall(r"from (batchicl\S*) import (.+)", page.read_text())]
    shown = {f"{module}.{name}" for module, names in found for name in names.split(", ")}
    assert len(shown) > 5
    assert shown <= {*interface.public_paths(), *interface.IN_THE_DOCS, *interface.PACKAGES}


@pytest.mark.parametrize("config", sorted(RELEASED.glob("configs/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_released_configs_still_run(config, tmp_path, model_folder, task_folder):
    data = yaml.safe_load(config.read_text())["data"]["init_args"]
    settings = {f"data.{name}": 2 for name in data if name.endswith("episodes") and name != "noisy_episodes"}
    if "episodes" in data:
        settings |= {"data.folder": str(task_folder("one").parent), "data.train_tasks": ["one"]}
        settings |= {"data.validation_tasks": [task_folder("two").name]}
    if "recipes" in data:
        settings |= {"data.recipes": [{"shots": 2, "rows": 12}], "data.cache": str(tmp_path / "cache")}
    assert train(str(config), tmp_path / "run", **settings, **{"model.base_model": str(model_folder)}) == 0
    assert len(AutoBatchICL.from_pretrained(tmp_path / "run/model").fit(TEXTS, LABELS).predict(QUERIES)) == len(QUERIES)
