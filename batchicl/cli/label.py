"""Label a file's texts on a local page, while a model learns from them and chooses the next."""

import os
import secrets
import shlex
import sys
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec

from batchicl.cli.flags import Command, add_labelling_flags, add_model_flags
from batchicl.options import DEFAULT_MODEL
from batchicl.utils.extras import require


def add_flags(parser: ArgumentParser) -> None:
    add_labelling_flags(parser)
    parser.add_argument(
        "--classes", nargs="+", action="extend", default=[], metavar="NAME", help="those that you know of already"
    )
    parser.add_argument("--instruction", help="what the task is, in a sentence")
    parser.add_argument("--port", type=int, default=0, help="(default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    require("serve")
    if not (flags.check or find_spec("torch")):
        raise ValueError("batchicl-light labels only with --check. To choose rows with an LM, install batchicl.")

    from batchicl.cli.inputs import find_saved_task, load_lm_model
    from batchicl.cli.labelling.app import application
    from batchicl.cli.labelling.labels_file import LabelsFile, lock_labels
    from batchicl.cli.labelling.learning import BackgroundLearner
    from batchicl.cli.labelling.session import Session
    from batchicl.cli.serving.listening import listening, serve

    if not flags.output.lower().endswith(".jsonl"):
        raise ValueError("--output must end in .jsonl. To label in a spreadsheet, use batchicl suggest.")
    with ExitStack() as stack:
        stack.enter_context(lock_labels(flags.output))
        listener, url = stack.enter_context(listening("127.0.0.1", flags.port))
        known = find_saved_task(flags) if flags.check else None
        classes = [*(() if known is None else map(str, known.classes)), *flags.classes]
        session = Session(LabelsFile.open(flags, verbatim=True, known=known), classes)
        if not flags.check:
            BackgroundLearner(session, partial(load_lm_model, flags, progress=False), flags.instruction).start()
        token = secrets.token_urlsafe(16)
        url = f"{url}/{token}/"
        print(f"Labelling on {url} into {flags.output}. Ctrl-C ends it.", file=sys.stderr, flush=True)
        if not flags.no_browser:
            webbrowser.open(url)
        with suppress(KeyboardInterrupt):
            serve(application(session, token), listener)
    print(f"\nNext: {next_command(flags)}", file=sys.stderr, flush=True)
    os._exit(0)  # all is on disk, and torch may abort if the interpreter ends under its thread


def next_command(flags: Namespace) -> str:
    """With the flags that give the same model."""
    model = ["--model", flags.model] if flags.model != DEFAULT_MODEL else []
    if flags.check:
        return shlex.join(["batchicl", "summarise", flags.input, *model, "--checked", flags.output])
    instruction = ["--instruction", flags.instruction] if flags.instruction else []
    return shlex.join(["batchicl", "fit", "--examples", flags.output, *instruction, *model, "--save", "router"])


LABEL_COMMAND = Command(
    "Label a file's texts on a local page, while a model learns from them and chooses the next.",
    "tickets.csv --output labels.jsonl --classes billing login",
    "input output classes check kind text_column instruction model",
    add_flags,
    run,
)
