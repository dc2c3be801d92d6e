"""Reads a command's files for whatever --model is. torch is imported only if that has an LM."""

from argparse import Namespace
from typing import TYPE_CHECKING

from batchicl.cli.flags import load_options, model_options
from batchicl.cli.student_inputs import StudentInputs
from batchicl.format.folder import Found
from batchicl.options import LoadOptions

if TYPE_CHECKING:
    from batchicl.cli.inputs import Inputs


def read_inputs(flags: Namespace) -> "Inputs | StudentInputs":
    found = _find(flags)
    if found.is_student and flags.command in ("predict", "serve"):
        return StudentInputs.read(flags, found)
    return read_lm_inputs(flags, found)


def read_lm_inputs(flags: Namespace, found: Found | None = None) -> "Inputs":
    from batchicl.cli.inputs import Inputs
    from batchicl.saved.source import Source

    return Inputs.read(flags, Source.of(found or _find(flags), LoadOptions(**model_options(flags))))


def _find(flags: Namespace) -> Found:
    if flags.calibration and flags.no_promise:
        raise ValueError("Pass --calibration or --no-promise, not both.")
    if flags.precision is not None and not flags.calibration:
        raise ValueError("--precision needs labelled rows of real traffic, as --calibration FILE.")
    return Found.at(flags.model, LoadOptions(**load_options(flags)))
