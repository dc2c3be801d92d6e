"""What import-linter cannot see of the layout."""

import ast
from pathlib import Path

APP = Path(__file__).parents[1] / "batchicl/app"
INSIDES = {"engine", "base_engine", "backbone", "lm", "bound", "state_", "fit_cache", "featuriser"}


def reaches_inside(source):
    return sorted({node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)} & INSIDES)


def test_the_application_does_not_reach_into_the_librarys_insides():
    assert reaches_inside("model.predictor_.lm.engine") == ["engine", "lm"]
    found = {str(path.relative_to(APP)): reaches_inside(path.read_text()) for path in APP.rglob("*.py")}
    assert len(found) > 50 and {name: used for name, used in found.items() if used} == {}
