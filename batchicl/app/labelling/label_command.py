"""The `label` command, which labels a file's texts on a local page, while a model learns and chooses the next."""

import os
import secrets
import sys
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import Command, add_labelling_flags, add_model_flags
from batchicl.app.cli.next_commands import fit_command, model_flags, write_command
from batchicl.utils.extras import require

if TYPE_CHECKING:
    from batchicl.app.labelling.labels_file import LabelsFile
    from batchicl.task.task import Task


def add_class_flags(parser: ArgumentParser) -> None:
    """Add the flags that tell `label` and `suggest` of classes, beside those of --model."""
    parser.add_argument(
        "--classes", nargs="+", action="extend", default=[], metavar="NAME", help="those that you know of already"
    )
    parser.add_argument(
        "--prediction-column", metavar="NAME", help="for --check on the output of predict (default: the newest)"
    )


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `label`."""
    add_labelling_flags(parser)
    add_class_flags(parser)
    parser.add_argument("--instruction", help="what the task is, in a sentence")
    parser.add_argument("--port", type=int, default=0, help="(default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Serve the page until Ctrl-C, print what to run next, and end the process."""
    require("serve")
    if not (flags.check or find_spec("torch")):
        raise ValueError("batchicl-light labels only with --check. To choose rows with an LM, install batchicl.")

    from batchicl.app.cli.inputs import load_lm_model
    from batchicl.app.labelling.labels_file import LabelsFile, lock_labels
    from batchicl.app.labelling.learning import BackgroundLearner
    from batchicl.app.labelling.routes import application
    from batchicl.app.labelling.session import Session
    from batchicl.app.serving.listening import listening, serve

    if not flags.output.lower().endswith(".jsonl"):
        raise ValueError("--output must end in .jsonl. To label in a spreadsheet, use batchicl suggest.")
    with ExitStack() as stack:
        stack.enter_context(lock_labels(flags.output))
        listener, url = stack.enter_context(listening("127.0.0.1", flags.port))
        saved = _find_saved_task(flags)
        # Checks and the review of a teacher's labels are for the saved task. Other labels may be for a new one.
        is_for_saved_task = flags.check or (saved is not None and saved.has_taught_examples)
        known = saved if is_for_saved_task else None
        session = Session(LabelsFile.open(flags, verbatim=True, known=known), flags.classes)
        if not flags.check:
            load_model = partial(load_lm_model, flags, progress=False)
            BackgroundLearner(session, load_model, flags.instruction, saved).start()
        token = secrets.token_urlsafe(16)
        url = f"{url}/{token}/"
        print(f"Labelling on {url} into {flags.output}. Ctrl-C ends it.", file=sys.stderr, flush=True)
        if not flags.no_browser:
            webbrowser.open(url)
        with suppress(KeyboardInterrupt):
            serve(application(session, token), listener)
    print(f"\n{describe_next_step(flags, session.file, saved is not None)}", file=sys.stderr, flush=True)
    os._exit(0)  # all is on disk, and torch may abort if the interpreter ends under its thread


def _find_saved_task(flags: Namespace) -> "Task | None":
    """Return any task that --model was saved with. Only checks cannot go on if the model cannot be read."""
    from batchicl.app.cli.inputs import find_saved_task

    try:
        return find_saved_task(flags)
    except (ValueError, OSError):
        if flags.check:
            raise
        return None  # the page will say why the model does not load


def describe_next_step(flags: Namespace, file: "LabelsFile", is_saved: bool) -> str:
    """Say what to run once the rows have labels. `is_saved` tells whether --model has examples of its own."""
    if not flags.check:
        given = {name: getattr(flags, name, None) for name in ("instruction", "label_separator")}
        return f"Next: {fit_command(given | model_flags(flags), flags.output, adds=is_saved)}"
    if not (is_saved or file.model_classes):
        return f"Checks correct a model's answers. Once you have a model, pass summarise --checked {flags.output}."
    answers = model_flags(flags) if is_saved else {"prediction_column": flags.prediction_column}
    values = answers | {
        "text_column": file.text_columns,
        "encoding": flags.encoding,
        "label_separator": getattr(flags, "label_separator", None),
        "checked": [flags.output],
    }
    return f"Next: {write_command('summarise', [flags.input], values)}"


LABEL_COMMAND = Command(
    "Label a file's texts on a local page, while a model learns from them and chooses the next.",
    "tickets.csv --output labels.jsonl --classes billing login",
    "input output classes check kind text_column instruction model",
    add_flags,
    run,
)
