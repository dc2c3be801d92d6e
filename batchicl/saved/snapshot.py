"""All that is saved of a model with an LM."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import REGISTRY
from batchicl.format.folder import EXAMPLES, STATE, TOKENIZER, TRAINED_ROWS, UNLABELLED, WEIGHTS
from batchicl.format.location import is_hub_name
from batchicl.format.schema import (
    AggregatorRecord,
    ExamplesFile,
    ModelRecord,
    Settings,
    TaskRecord,
    TokenizerFile,
    TokenizerRecord,
)
from batchicl.saved import writing
from batchicl.saved.state import State
from batchicl.saved.tokenizer import own_tokenizer
from batchicl.saved.training import Training
from batchicl.utils.tensors import tensor_bytes
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import adapters, identity


@dataclass(frozen=True)
class Snapshot:
    """Everything that is saved."""

    base_model: ModelRecord
    aggregator: Aggregator | None
    settings: Settings = field(default_factory=Settings)
    tokenizer: TokenizerRecord | None = None
    encoder: ModelRecord | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    task: TaskRecord | None = None
    examples: ExamplesFile | None = None
    write_adapter: Callable[[Path], None] | None = None
    training: Training = field(default_factory=Training)
    state: State | None = None
    unlabelled_summary: Mapping[str, Tensor] = field(default_factory=dict)
    own_tokenizer: TokenizerFile | None = None
    default_encoder: ModelRecord | None = None

    def save(self, folder: str | os.PathLike[str]) -> None:
        writing.save(folder, self._write)

    def push(self, repo_id: str, private: bool | None, token: str | bool | None, commit_message: str) -> str:
        self._aggregator_record()  # one that cannot be saved is refused before a repo is made
        for option, named in (("base_model", self.base_model), ("encoder", self.encoder)):
            if named and not is_hub_name(named.name):
                what = f"The {option.replace('_', ' ')} {named.name!r}"
                warnings.warn(f"{what} is not on the Hub, so others must pass {option}=.", stacklevel=3)
        is_personal = bool(self.examples or self.training.rows)
        return writing.push(repo_id, self._write, private, token, commit_message, is_personal)

    def _write(self, folder: Path) -> dict[str, Any]:
        record = self._aggregator_record()
        if self.aggregator is not None and (weights := self.aggregator.state_dict()):
            (folder / WEIGHTS).write_bytes(tensor_bytes(weights))
        if self.examples is not None:
            (folder / EXAMPLES).write_text(writing.as_json(self.examples), encoding="utf-8")
        if self.training.rows:
            (folder / TRAINED_ROWS).write_text(json.dumps(sorted(self.training.rows)), encoding="utf-8")
        if self.state:
            (folder / STATE).write_bytes(tensor_bytes(self.state.tensors))
        if self.unlabelled_summary:
            (folder / UNLABELLED).write_bytes(tensor_bytes(dict(self.unlabelled_summary)))
        if self.own_tokenizer:
            (folder / TOKENIZER).write_text(writing.as_json(self.own_tokenizer), encoding="utf-8")
        if self.write_adapter:
            self.write_adapter(folder)
        return {
            "base_model": self.base_model,
            "settings": self.settings,
            "tokenizer": self.tokenizer,
            "encoder": self.encoder,
            "default_encoder": self.default_encoder,
            "aggregator": record,
            "task": self.task,
            "training": self.training.figures,
            "state": self.state.record if self.state else None,
        }

    def _aggregator_record(self) -> AggregatorRecord | None:
        if self.aggregator is None:
            return None
        kind = type(self.aggregator)
        if getattr(REGISTRY.get(getattr(kind, "name", "")), "__qualname__", None) != kind.__qualname__:
            raise ValueError(f"To save {kind.__name__}, give it a name with @register('...').")
        return AggregatorRecord(name=kind.name, options=asdict(self.aggregator.config), choices=self.choices)


def snapshot(engine: Engine, aggregator: Aggregator | None, **others: Any) -> Snapshot:
    backbone = engine.backbone
    base_model = engine.origin.record().model_copy(update=identity.signature(backbone))
    # Half precision that the hardware suggested is left for the next machine to decide.
    by_hardware = backbone.dtype.itemsize < 4 and backbone.dtype == engine.suggested_dtype and not backbone.is_int8
    settings = Settings(**engine.settings, dtype=None if by_hardware else backbone.dtype_name)
    write_adapter = partial(adapters.write, backbone.model, base_model) if backbone.adapters else None
    tokenizer, encoder = engine.tokenizer.record(), engine.encoder.origin.record() if engine.encoder else None
    others["own_tokenizer"] = None if engine.has_base_tokenizer else own_tokenizer(engine.tokenizer, engine.origin)
    others["default_encoder"] = engine.default_encoder and (encoder or engine.default_encoder.record())
    return Snapshot(base_model, aggregator, settings, tokenizer, encoder, write_adapter=write_adapter, **others)
