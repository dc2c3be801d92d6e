"""Writing a model to a folder or to the Hub."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from pydantic import BaseModel
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import REGISTRY
from batchicl.format.folder import EXAMPLES, STATE, TOKENIZER, TRAINED_ROWS, UNLABELLED, WEIGHTS, checksum
from batchicl.format.location import CONFIG, is_hub_name
from batchicl.format.replacing import check_no_other_adapter, listed_in, replacing
from batchicl.format.schema import (
    FORMAT,
    AggregatorRecord,
    Config,
    ExamplesFile,
    ModelRecord,
    Settings,
    TaskRecord,
    TokenizerFile,
    TokenizerRecord,
)
from batchicl.saved.card import CARD, MARK, model_card
from batchicl.saved.state import State
from batchicl.saved.tokenizer import own_tokenizer
from batchicl.saved.training import Training
from batchicl.task.inputs import WrongTypeError
from batchicl.utils.files import writing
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

    def save(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        with replacing(folder) as new:
            self._write(new, "path/to/this/folder", with_card=not (folder / CARD).exists() or _is_ours(folder / CARD))

    def push(self, repo_id: str, private: bool | None, token: str | bool | None, commit_message: str) -> str:
        """In one commit, which also removes what is left of an earlier push. Returns the commit's URL."""
        self._aggregator_record()  # one that cannot be saved is refused before a repo is made
        for option, named in (("base_model", self.base_model), ("encoder", self.encoder)):
            if named and not is_hub_name(named.name):
                what = f"The {option.replace('_', ' ')} {named.name!r}"
                warnings.warn(f"{what} is not on the Hub, so others must pass {option}=.", stacklevel=3)
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
        repo = api.model_info(repo_id)
        if private and not repo.private:  # the flag counts only where the repo is new
            raise ValueError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private, or choose another name."
            )
        there = {file.rfilename for file in repo.siblings or ()}
        with TemporaryDirectory() as scratch, TemporaryDirectory() as downloads, writing(Path(scratch)):

            def fetch(name: str) -> Path:
                return Path(api.hf_hub_download(repo_id, name, revision=repo.sha, cache_dir=downloads))

            new, ours = Path(scratch), there & listed_in(fetch(CONFIG) if CONFIG in there else None)
            self._write(new, repo_id, with_card=CARD not in there or _is_ours(fetch(CARD)))
            check_no_other_adapter(new, there - ours, fetch, repo_id)
            stale = sorted(name for name in ours if not (new / name).exists())
            if EXAMPLES in stale:
                warnings.warn(f"Examples from an earlier push stay in the history of {repo_id}.", stacklevel=3)
            added = [CommitOperationAdd(path.name, path) for path in sorted(new.iterdir())]
            deleted = [CommitOperationDelete(name) for name in stale]
            return api.create_commit(repo_id, [*added, *deleted], commit_message=commit_message).commit_url

    def _write(self, folder: Path, name: str, with_card: bool) -> None:
        record = self._aggregator_record()
        if self.aggregator is not None and (weights := self.aggregator.state_dict()):
            (folder / WEIGHTS).write_bytes(tensor_bytes(weights))
        if self.examples is not None:
            (folder / EXAMPLES).write_text(_json(self.examples), encoding="utf-8")
        if self.training.rows:
            (folder / TRAINED_ROWS).write_text(json.dumps(sorted(self.training.rows)), encoding="utf-8")
        if self.state:
            (folder / STATE).write_bytes(tensor_bytes(self.state.tensors))
        if self.unlabelled_summary:
            (folder / UNLABELLED).write_bytes(tensor_bytes(dict(self.unlabelled_summary)))
        if self.own_tokenizer:
            (folder / TOKENIZER).write_text(_json(self.own_tokenizer), encoding="utf-8")
        if self.write_adapter:
            self.write_adapter(folder)
        config = Config(
            format=FORMAT,
            written_by=f"batchicl {version('batchicl')}",
            base_model=self.base_model,
            settings=self.settings,
            tokenizer=self.tokenizer,
            encoder=self.encoder,
            aggregator=record,
            task=self.task,
            training=self.training.figures,
            state=self.state.record if self.state else None,
            files=sorted(os.listdir(folder)),
            checksums={path.name: checksum(path) for path in sorted(folder.iterdir())},
        )
        text = _json(config)
        (folder / CONFIG).write_text(text, encoding="utf-8")
        if with_card:
            (folder / CARD).write_text(model_card(Config(**json.loads(text)), name), encoding="utf-8")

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
    return Snapshot(base_model, aggregator, settings, tokenizer, encoder, write_adapter=write_adapter, **others)


def _is_ours(card: Path) -> bool:
    return MARK.encode() in card.read_bytes()


def _json(record: BaseModel) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise WrongTypeError(f"Cannot save {value!r}: options and labels must be JSON data.")

    return json.dumps(record.model_dump(by_alias=True), indent=1, ensure_ascii=False, default=plain) + "\n"
