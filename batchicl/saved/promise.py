"""A promise in a save: its rows, and its threshold with the identity of the model that it was set for."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationSet


@dataclass(frozen=True)
class SavedCalibration:
    calibration: CalibrationSet
    identity: dict[str, Any] | None
    """None where nothing shows what the threshold was set for."""

    @classmethod
    def restore(cls, record: dict[str, Any]) -> "SavedCalibration":
        calibration = CalibrationSet.restore(record)
        if (found := record["threshold"]) is None:
            return cls(calibration, None)
        promise = AbstentionThreshold(record["precision"], found["threshold"], found["answered"])
        return cls(replace(calibration, promise=promise), found["identity"])

    def record(self) -> dict[str, Any]:
        promise = self.calibration.promise
        return self.calibration.record() | {"threshold": promise and asdict(promise) | {"identity": self.identity}}

    def for_model(self, identity: dict[str, Any]) -> CalibrationSet:
        """It keeps its threshold only if that was set for this very model."""
        holds = self.identity is not None and self.identity.items() <= identity.items()
        return self.calibration if holds else self.calibration.unset()
