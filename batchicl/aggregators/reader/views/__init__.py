"""Views: cheap opinions on a text's class. They are scores, so they mean the same for every LM.

Each file here that defines a `View` is found by itself.
"""

import importlib
import pkgutil
from dataclasses import asdict
from typing import Any

from batchicl.aggregators.reader.views.base import View

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def standard_views() -> list[dict[str, Any]]:
    """The list for a new reader, as it is saved."""
    classes = sorted(View.classes.values(), key=lambda cls: cls.rank)
    return [{"view": cls.name, "version": cls.version, **asdict(view)} for cls in classes for view in cls.standard()]


def view_from(record: dict[str, Any]) -> View:
    options = dict(record)
    name, version = options.pop("view", None), options.pop("version", None)
    if (name, version) not in View.classes:
        raise ValueError(f"This batchicl has no version {version} of the view {name!r}. Upgrade batchicl.")
    return View.classes[name, version](**options)
