"""What `fit` got from the LM, saved beside the examples so that loading need not run it again."""

import warnings
from dataclasses import dataclass
from importlib.metadata import version

from torch import Tensor

from batchicl.format.folder import STATE, SavedFolder
from batchicl.format.schema import StateRecord
from batchicl.wrappers.engine import Engine


@dataclass(frozen=True)
class State:
    record: StateRecord
    """For the config: what the tensors hold for, and what the routes' trials found."""
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, engine: Engine, tensors: dict[str, Tensor]) -> "State":
        return cls(
            StateRecord(made_with=engine.identity(), trials=engine.trials(), tried_with=_tried_with(engine)), tensors
        )


def usable_tensors(saved: SavedFolder, engine: Engine) -> dict[str, Tensor]:
    """Empty, with a warning that says why, if they do not hold for this model. The examples are then read again."""
    record = saved.config.state
    if not record or not saved.has(STATE):
        return {}
    changed = [name for name, value in engine.identity().items() if record.made_with.get(name) != value]
    try:
        if changed:
            raise ValueError(f"{' and '.join(changed)} changed since {saved.location} was saved")
        tensors = saved.tensors(STATE)
    except (ValueError, FileNotFoundError) as error:
        warnings.warn(
            f"Fitting again, because {str(error)[0].lower()}{str(error)[1:].removesuffix('.')}.", stacklevel=4
        )
        return {}
    if record.tried_with == _tried_with(engine):
        engine.take_trials(record.trials)
    return tensors


def _tried_with(engine: Engine) -> list[str]:
    backbone = engine.backbone
    settings = backbone.device.type, backbone.config._attn_implementation, engine.settings["route"]  # noqa: SLF001
    return [*map(version, ("batchicl", "torch", "transformers")), *map(str, settings)]
