"""The saved models that `score` is given: checked without an LM, and then loaded one at a time."""

import os
from argparse import Namespace
from dataclasses import dataclass

from batchicl.app.cli.flags import model_options
from batchicl.app.cli.inputs import find_saved
from batchicl.app.teaching.student import Student
from batchicl.options import DEFAULT_MODEL
from batchicl.prediction.gold import Candidate
from batchicl.prediction.model import Model
from batchicl.saved.folder import STATE, SavedFolder
from batchicl.utils.location import is_hub_name


@dataclass(frozen=True)
class Save:
    """A save is a model or a student that is ready to be scored, with the flags that name it as --model."""

    flags: Namespace
    folder: SavedFolder
    candidate: Candidate
    student: Student | None
    """A student is loaded at once, since it is small."""

    @classmethod
    def open(cls, flags: Namespace) -> "Save":
        """Find and check the save that --model names. No LM is loaded."""
        folder = None if flags.model == DEFAULT_MODEL else find_saved(flags)
        if folder is None or folder.task is None:
            raise ValueError(
                f"{flags.model} holds no examples, so it has no answers to score. Name a student, or a model from "
                "batchicl fit --save FOLDER. To try an LM on a labelled file, use batchicl evaluate."
            )
        if folder.is_student:
            student = Student.from_pretrained(folder)
            return cls(flags, folder, Candidate(student.predictor_.task, student.known_rows()), student)
        _check_loadable(folder, flags)
        return cls(flags, folder, Candidate(folder.task, folder.trained_rows), None)

    def load(self) -> Model:
        """Return the model as it was saved."""
        if self.student:
            return self.student
        from batchicl.lm_model import LMModel

        return LMModel.from_pretrained(self.folder, **model_options(self.flags))


def _check_loadable(folder: SavedFolder, flags: Namespace) -> None:
    """Refuse a save that is damaged or whose LM has moved, so that it does not fail after another has been scored."""
    from batchicl.lm_model import aggregator_for

    for file in folder.config.files:
        if file != STATE:  # the state only makes loading quick
            folder.content(file)
    assert folder.task is not None
    aggregator_for(folder.task, "auto", folder, flags.trust_remote_code)
    base = folder.config.base_model.name
    if flags.base_model is None and not is_hub_name(base) and not os.path.isdir(base):
        raise ValueError(f"The base model of {flags.model}, {base!r}, is not here. Name its place with --base-model.")
