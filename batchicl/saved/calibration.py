"""A calibration set in a save: its rows, and its threshold with the identity of the model that it was set for."""

from dataclasses import dataclass
from typing import Any

from batchicl.format.schema import CalibrationRecord, ExamplesFile, ThresholdRecord
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationRow, CalibrationSet


@dataclass(frozen=True)
class SavedCalibration:
    calibration: CalibrationSet
    identity: dict[str, Any] | None
    """None where nothing shows what the threshold was set for."""

    @classmethod
    def restore(cls, file: ExamplesFile) -> "SavedCalibration | None":
        if old := file.promise:
            return cls(
                CalibrationSet(old.precision, (), AbstentionThreshold(old.precision, old.threshold, old.answered)), None
            )
        if (record := file.calibration) is None:
            return None
        found, rows = record.threshold, tuple(CalibrationRow(*row) for row in record.rows)
        threshold = AbstentionThreshold(record.precision, found.threshold, found.answered) if found else None
        return cls(CalibrationSet(record.precision, rows, threshold), found.identity if found else None)

    def record(self) -> CalibrationRecord:
        calibration, threshold = self.calibration, None
        if (found := calibration.threshold) and self.identity:
            threshold = ThresholdRecord(threshold=found.threshold, answered=found.answered, identity=self.identity)
        return CalibrationRecord(precision=calibration.precision, rows=list(calibration.rows), threshold=threshold)

    def for_model(self, identity: dict[str, Any]) -> CalibrationSet:
        """It keeps its threshold only if that was set for this very model."""
        holds = self.identity == identity
        if self.identity and not self.calibration.rows:  # it cannot be set again, and tells less of its model
            holds = self.identity.items() <= identity.items()
        return self.calibration if holds else self.calibration.without_threshold()
