"""Between a live model's parts and a saved one."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchicl.aggregators.base import Aggregator, restore
from batchicl.saved import task_record
from batchicl.saved.card import is_hub_name
from batchicl.saved.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXAMPLES, SavedFolder
from batchicl.saved.snapshot import Snapshot
from batchicl.task import Task
from batchicl.wrappers import adapters, identity, loading
from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.engine import Engine


def snapshot(engine: Engine, aggregator: Aggregator | None, **others: Any) -> Snapshot:
    backbone = engine.backbone
    base_model = engine.origin | identity.signature(backbone)
    # Half precision that the hardware suggested is left for the next machine to decide.
    by_hardware = backbone.dtype.itemsize < 4 and backbone.dtype == loading.best_dtype(backbone.device, backbone.dtype)
    settings = engine.settings | {"dtype": None if by_hardware else str(backbone.dtype).removeprefix("torch.")}
    write_adapter = partial(adapters.write, backbone.model, base_model) if backbone.adapters else None
    return Snapshot(base_model, aggregator, settings, write_adapter=write_adapter, **others)


@dataclass(frozen=True)
class Source:
    """What `from_pretrained` was pointed at: a plain LM, or a saved model that names one."""

    lm_name: str
    revision: str | None
    token: str | bool | None
    saved: SavedFolder | None = None
    moved: bool = False

    @classmethod
    def find(
        cls,
        name: str | os.PathLike[str],
        base_model: str | os.PathLike[str] | None,
        revision: str | None,
        token: str | bool | None,
    ) -> "Source":
        saved = SavedFolder.find(name, revision, token)
        if saved is None:
            if base_model is not None:
                raise ValueError(f"base_model= is for a saved batchicl model, and {name} is not one.")
            return cls(os.fspath(name), revision, token)
        if base_model is not None:
            return cls(os.fspath(base_model), None, token, saved, moved=True)
        base = saved.config["base_model"]
        if not is_hub_name(base["name"]) and not os.path.isdir(base["name"]):
            raise ValueError(f"The base model of {name}, {base['name']!r}, is not here. Pass base_model=.")
        return cls(base["name"], base["revision"], token, saved)

    @property
    def task_record(self) -> dict[str, Any] | None:
        return self.saved.config["task"] if self.saved else None

    def choices(self, backbone: Backbone) -> dict[str, Any]:
        """What `fit` had settled on, if that was on this LM."""
        if self.saved is None or identity.difference(self.saved.config["base_model"], backbone):
            return {}
        return self.saved.config["aggregator"]["choices"]

    def settings(self, **given: Any) -> dict[str, Any]:
        """The saved settings, where the caller left the default."""
        saved = self.saved.config["settings"] if self.saved else {}
        return {name: saved.get(name, value) if value in (None, "auto") else value for name, value in given.items()}

    def aggregator(self) -> Aggregator | None:
        return restore(self.saved) if self.saved else None

    def task(self) -> Task | None:
        if self.saved and self.saved.has(EXAMPLES):
            return task_record.restore(self.saved.config["task"], self.saved.json(EXAMPLES))
        return None

    def load(self, device: Any, dtype: Any, device_map: Any, trust_remote_code: bool) -> loading.Loaded:
        saved = self.saved
        adapted = saved is not None and saved.has(ADAPTER_WEIGHTS)
        if saved and adapted:  # damage is reported before the LM is loaded
            saved.json(ADAPTER_CONFIG)
            saved.tensors(ADAPTER_WEIGHTS)
        access = {"revision": self.revision, "token": self.token, "trust_remote_code": trust_remote_code}
        loaded = loading.load(self.lm_name, device, dtype, device_map, **access)
        if saved and (adapted or not self.moved):
            identity.check_same(saved.config["base_model"], Backbone(loaded.lm, saved.config["settings"].get("blocks")))
        if saved and adapted:
            return loaded._replace(lm=adapters.attach(loaded.lm, str(saved.path(ADAPTER_WEIGHTS).parent)))
        return loaded
