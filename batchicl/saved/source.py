"""What `from_pretrained` was pointed at: a plain LM, or a saved model that names one."""

import os
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from batchicl.aggregators.base import Aggregator, identity_of, restore
from batchicl.format.folder import ADAPTER_WEIGHTS, EXAMPLES, TOKENIZER, UNLABELLED, Found, SavedFolder
from batchicl.format.location import ADAPTER_CONFIG, Location, is_hub_name
from batchicl.format.schema import AdapterConfig, ExamplesFile, ModelRecord, TaskRecord
from batchicl.options import DEFAULT_ENCODER, ENCODER_REVISION, NO_ENCODER, LoadOptions
from batchicl.saved.calibration import SavedCalibration
from batchicl.saved.examples import restore_task
from batchicl.saved.tokenizer import saved_tokenizer
from batchicl.saved.training import Training, training_of
from batchicl.task.sentences import sentences
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary
from batchicl.wrappers.model import adapters, identity, int8, loading
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder
from batchicl.wrappers.text.tokenizer import sample_tokens


@dataclass(frozen=True)
class Source:
    lm: Location
    options: LoadOptions
    """With the saved settings, where the caller left the default."""
    saved: SavedFolder | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str], options: LoadOptions) -> "Source":
        return cls.of(Found.at(name, options), options)

    @classmethod
    def of(cls, found: Found, options: LoadOptions) -> "Source":
        """Reads no weights."""
        location, saved = found
        if found.is_student:
            raise ValueError(
                f"{location} is a student, which has no LM. Load it with batchicl.Student.from_pretrained, or use "
                "batchicl predict or serve."
            )
        if saved is None:
            if options.base_model is not None:
                raise ValueError(f"base_model= is for a saved batchicl model, and {location} is not one.")
            return cls(location, options)
        base, settings = saved.config.base_model, saved.config.settings
        left = [name for name in settings.model_fields_set if getattr(options, name) in (None, "auto")]
        if settings.dtype == "int8" and "dtype" in left:
            on_cpu = replace(options, device=options.device or (None if options.device_map else "cpu"))
            if options.dtype == "auto" or not int8.can_run(loading.device_for(on_cpu)):
                left.remove("dtype")  # the hardware chooses
        options = replace(options, **{name: getattr(settings, name) for name in left})
        if options.base_model is not None:
            return cls(location.other(os.fspath(options.base_model)), options, saved)
        if not is_hub_name(base.name) and not os.path.isdir(base.name):
            raise ValueError(f"The base model of {location}, {base.name!r}, is not here. Pass base_model=.")
        return cls(location.other(base.name, base.revision, base.subfolder), options, saved)

    @property
    def saved_task(self) -> TaskRecord | None:
        """The default wording for new examples."""
        return self.saved.config.task if self.saved and self.options.saved_wording else None

    def choices(self, backbone: Backbone) -> dict[str, Any]:
        """What `fit` had settled on, if that was on this LM."""
        if self.saved is None or identity.difference(self.saved.config.base_model, backbone):
            return {}
        return self.saved.config.aggregator.choices if self.saved.config.aggregator else {}

    def aggregator(self) -> Aggregator | None:
        return restore(self.saved) if self.saved else None

    def task(self) -> Task | None:
        if not (self.saved and (file := self._examples)):
            return None
        summary = None
        if record := file.unlabelled_summary:
            arrays = {name: tensor.numpy() for name, tensor in self.saved.tensors(UNLABELLED).items()}
            summary = UnlabelledSummary(record.digest, record.wordings, arrays)
        with self.saved.blaming(f"{EXAMPLES}, or the task in the config,"):
            return restore_task(self.saved.config.task, file, summary)

    def on_lm(self, task: Task, backbone: Backbone, aggregator: str | Aggregator = "auto") -> Task:
        """Of what unlabelled texts showed, only the class shares mean the same with other models or prompts."""
        if not (self.saved and (summary := task.unlabelled_summary) and (saved := self.task())):
            return task
        same_prompts = task.is_like(saved) and self.options.chat == self.saved.config.settings.chat
        if same_prompts and aggregator == "auto" and self._has_saved_models(backbone):
            return task
        return task.changed(unlabelled=replace(summary, arrays={"log_prior": summary.arrays["log_prior"]}))

    def calibration(self) -> SavedCalibration | None:
        return SavedCalibration.restore(self._examples) if self._examples else None

    def calibration_on(self, backbone: Backbone) -> SavedCalibration | None:
        """With the identity of the model that it holds for."""
        if (saved := self.calibration()) and self._examples and self._examples.promise:
            return replace(saved, identity=self._format_2_identity(backbone))
        return saved

    def training(self) -> Training:
        return training_of(self.saved) if self.saved else Training()

    @cached_property
    def _examples(self) -> ExamplesFile | None:
        return self.saved.json(EXAMPLES, ExamplesFile) if self.saved and self.saved.has(EXAMPLES) else None

    def _has_saved_models(self, backbone: Backbone) -> bool:
        """As far as names and sketches tell."""
        if self.saved is None:
            return False
        config, encoder = self.saved.config, self.options.encoder and os.fspath(self.options.encoder)
        if encoder in NO_ENCODER:
            return not (config.encoder or identity.difference(config.base_model, backbone))
        same_encoder = encoder in (None, config.encoder and config.encoder.name)
        return same_encoder and not identity.difference(config.base_model, backbone)

    def _format_2_identity(self, backbone: Backbone) -> dict[str, Any] | None:
        """Format 2 did not record what its threshold was set for. This is as much as the rest of the save shows."""
        saved, aggregator = self.task(), self.aggregator()
        if not (self.saved and saved and aggregator and self._has_saved_models(backbone)):
            return None
        # Such texts were read in another way, and such shares estimated in another.
        unlabelled = any(len(sentences(value)) > 1 for text in saved.unlabelled for value in text)
        if unlabelled or saved.prior == "unlabelled" or any(saved.shared_sentences().of_fields):
            return None
        known = saved.identity() | {"the aggregator": identity_of(aggregator)}
        if state := self.saved.config.state:
            return known | state.made_with
        settings = self.saved.config.settings
        is_as_saved = all(getattr(self.options, name) == getattr(settings, name) for name in ("chat", "dtype"))
        return known if is_as_saved and self.options.base_model is None else None

    def default_encoder(self) -> Location | None:
        """It goes by the call alone, and never by what is cached.

        An LM in a folder gets none, since that call would otherwise never touch the network.
        """
        if self.options.encoder is not None:
            return None
        record = ModelRecord(name=DEFAULT_ENCODER, revision=ENCODER_REVISION) if is_hub_name(self.lm.name) else None
        if record := self.saved.config.default_encoder if self.saved else record:
            return replace(self.lm, name=record.name, revision=record.revision, subfolder=None)
        return None

    def encoder(self) -> SentenceEncoder | None:
        """The one that was asked for, or else the saved one."""
        options, record = self.options, self.saved.config.encoder if self.saved else None
        if options.encoder in NO_ENCODER:
            return None
        if options.encoder and not (record and record.name == options.encoder):
            record = ModelRecord(name=os.fspath(options.encoder), revision=None)
        if record is None:
            return None
        if not is_hub_name(record.name) and not os.path.isdir(record.name):
            raise ValueError(f"The encoder {record.name!r} is not here. Say where it is with encoder=.")
        location = self.lm.other(record.name, record.revision)
        return SentenceEncoder(location, loading.device_for(options), options.trust_remote_code)

    def load(self) -> loading.Loaded:
        if self.options.dtype not in ("int8", torch.int8):
            return self._load(self.options)
        # All but the blocks' linear layers stays in the dtype that suits the CPU.
        options = replace(self.options, dtype=None, device=self.options.device or "cpu")
        int8.check(loading.device_for(options))
        loaded = self._load(options)
        int8.quantise(Backbone(loaded.lm, options.blocks).blocks)
        return loaded

    def _load(self, options: LoadOptions) -> loading.Loaded:
        saved = self.saved
        adapted = saved is not None and saved.has(ADAPTER_WEIGHTS)
        if saved and adapted:  # damage is reported before the LM is loaded
            saved.json(ADAPTER_CONFIG, AdapterConfig)
            saved.tensors(ADAPTER_WEIGHTS)
        loaded = loading.load(self.lm, options)
        if saved is None:
            return loaded
        base, backbone = saved.config.base_model, Backbone(loaded.lm, self.options.blocks)
        if adapted or self.options.base_model is None:
            identity.check_same(base, backbone)
        if (record := saved.config.tokenizer) and not identity.difference(base, backbone):
            if saved.has(TOKENIZER):
                loaded = loaded._replace(tokenizer=saved_tokenizer(saved))
            loaded.tokenizer.chat_template = record.chat_template
            if record.sample != sample_tokens(loaded.tokenizer):
                warnings.warn(
                    f"{saved.location} was saved with another tokenizer than that of {self.lm}, so its answers "
                    "may differ. Save the LM and your tokenizer in one folder, and pass that as base_model=.",
                    stacklevel=2,
                )
        if adapted:
            return loaded._replace(lm=adapters.attach(loaded.lm, Location(str(saved.path(ADAPTER_WEIGHTS).parent))))
        return loaded
