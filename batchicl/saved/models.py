"""Between a live model's parts and a saved one."""

import os
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchicl.aggregators.base import Aggregator, restore
from batchicl.location import ADAPTER_CONFIG, Location, is_hub_name
from batchicl.saved import task_record
from batchicl.saved.folder import ADAPTER_WEIGHTS, EXAMPLES, SavedFolder
from batchicl.saved.schema import EXAMPLES_SHAPE
from batchicl.saved.snapshot import Snapshot
from batchicl.task import Task
from batchicl.wrappers import adapters, identity, loading
from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.tokenizer import sample_tokens


def snapshot(engine: Engine, aggregator: Aggregator | None, **others: Any) -> Snapshot:
    backbone = engine.backbone
    base_model = engine.origin.record() | identity.signature(backbone)
    # Half precision that the hardware suggested is left for the next machine to decide.
    by_hardware = backbone.dtype.itemsize < 4 and backbone.dtype == engine.suggested_dtype
    settings = engine.settings | {"dtype": None if by_hardware else str(backbone.dtype).removeprefix("torch.")}
    write_adapter = partial(adapters.write, backbone.model, base_model) if backbone.adapters else None
    return Snapshot(base_model, aggregator, settings, engine.tokenizer.record(), write_adapter=write_adapter, **others)


@dataclass(frozen=True)
class Source:
    """What `from_pretrained` was pointed at: a plain LM, or a saved model that names one."""

    lm: Location
    saved: SavedFolder | None = None
    moved: bool = False

    @classmethod
    def find(cls, location: Location, base_model: str | os.PathLike[str] | None = None) -> "Source":
        location = location.reached()
        saved = SavedFolder.find(location)
        if saved is None:
            if base_model is not None:
                raise ValueError(f"base_model= is for a saved batchicl model, and {location} is not one.")
            return cls(location)
        if base_model is not None:
            return cls(location.other(os.fspath(base_model)), saved, moved=True)
        base = saved.config["base_model"]
        if not is_hub_name(base["name"]) and not os.path.isdir(base["name"]):
            raise ValueError(f"The base model of {location}, {base['name']!r}, is not here. Pass base_model=.")
        return cls(location.other(base["name"], base["revision"], base["subfolder"]), saved)

    @property
    def task_record(self) -> dict[str, Any] | None:
        return self.saved.config["task"] if self.saved else None

    def choices(self, backbone: Backbone) -> dict[str, Any]:
        """What `fit` had settled on, if that was on this LM."""
        if self.saved is None or identity.difference(self.saved.config["base_model"], backbone):
            return {}
        return (self.saved.config["aggregator"] or {}).get("choices", {})

    def settings(self, **given: Any) -> dict[str, Any]:
        """The saved settings, where the caller left the default."""
        saved = self.saved.config["settings"] if self.saved else {}
        return {name: saved.get(name, value) if value in (None, "auto") else value for name, value in given.items()}

    def aggregator(self) -> Aggregator | None:
        return restore(self.saved) if self.saved else None

    def task(self) -> Task | None:
        if not (self.saved and self.saved.has(EXAMPLES)):
            return None
        examples = self.saved.json(EXAMPLES, EXAMPLES_SHAPE)
        with self.saved.blaming(f"{EXAMPLES}, or the task in the config,"):
            return task_record.restore(self.saved.config["task"], examples)

    def load(self, device: Any, dtype: Any, device_map: Any, trust_remote_code: bool) -> loading.Loaded:
        saved = self.saved
        adapted = saved is not None and saved.has(ADAPTER_WEIGHTS)
        if saved and adapted:  # damage is reported before the LM is loaded
            saved.json(ADAPTER_CONFIG, {"peft_type": str})
            saved.tensors(ADAPTER_WEIGHTS)
        loaded = loading.load(self.lm, device, dtype, device_map, trust_remote_code)
        if saved is None:
            return loaded
        base, backbone = saved.config["base_model"], Backbone(loaded.lm, saved.config["settings"].get("blocks"))
        if adapted or not self.moved:
            identity.check_same(base, backbone)
        if (record := saved.config["tokenizer"]) and not identity.difference(base, backbone):
            loaded.tokenizer.chat_template = record["chat_template"]
            if record["sample"] != sample_tokens(loaded.tokenizer):
                warnings.warn(
                    f"{saved.location} was saved with another tokenizer than that of {self.lm}, so its answers "
                    "may differ. Save the LM and your tokenizer in one folder, and pass that as base_model=.",
                    stacklevel=2,
                )
        if adapted:
            return loaded._replace(lm=adapters.attach(loaded.lm, Location(str(saved.path(ADAPTER_WEIGHTS).parent))))
        return loaded
