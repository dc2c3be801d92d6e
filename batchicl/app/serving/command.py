"""The `serve` command, which answers requests over HTTP with a saved model or a file of examples."""

import ipaddress
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from batchicl.app.cli.flags import (
    Command,
    OneFile,
    add_any_task_flags,
    add_generation_flags,
    add_label_flags,
    add_model_flags,
    output_options,
)
from batchicl.utils.extras import require

# This environment variable holds the bearer token.
TOKEN = "BATCHICL_TOKEN"


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `serve`."""
    parser.epilog = f"If {TOKEN} is set, /predict, /generate and /extract need it as a bearer token."
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--open", action="store_true", help=f"serve other machines without {TOKEN}")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--queue", type=int, default=4096, metavar="N", help="most waiting texts (default: %(default)s)"
    )
    parser.add_argument(
        "--corrections",
        action=OneFile,
        type=Path,
        metavar="FILE",
        help="take changes to the examples at /examples, and keep them here",
    )
    add_any_task_flags(parser)
    add_label_flags(parser.add_argument_group("answers of /predict"))
    add_generation_flags(parser.add_argument_group("answers of /generate"))
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Serve until the process is told to end. The flags, files and port are checked before the model is loaded."""
    require("serve")
    if flags.queue < 1:
        raise ValueError("--queue must be at least 1.")
    token = _read_token(flags)
    address = _resolve_address(flags, has_token=bool(token))

    from batchicl.app.answering.columns import OutputColumns
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.serving.corrections import Corrections
    from batchicl.app.serving.corrections_file import CorrectionsFile
    from batchicl.app.serving.listening import listening, serve
    from batchicl.app.serving.routes import application
    from batchicl.utils.files import hold_lock
    from batchicl.utils.location import is_hub_name

    options = output_options(flags)
    inputs = InputFiles.read(flags, takes_student=True)
    inputs.check(options)
    with listening(address, flags.port) as (listener, url), ExitStack() as locks:
        file = None
        if flags.corrections:
            path = flags.corrections
            refusal = f"Another server keeps its corrections in {path}. Choose another file."
            locks.enter_context(hold_lock(Path(f"{path}.lock"), refusal))
            file = CorrectionsFile(path, inputs.task, inputs.saved.config.student if inputs.saved else None)
            inputs = replace(inputs, task=file.read())
        model = inputs.fit(inputs.load_model())
        name = flags.model if is_hub_name(flags.model) else os.path.basename(os.path.abspath(flags.model))
        output = OutputColumns(model, options)
        corrections = Corrections(file, model) if file else None
        app = application(output, flags.queue, token, name, corrections)
        print(f"Serving on {url}", file=sys.stderr, flush=True)
        serve(app, listener)


def _read_token(flags: Namespace) -> str | None:
    """Return the bearer token, or None if the server may do without one."""
    token = os.environ.get(TOKEN)
    if token == "":
        raise ValueError(f"{TOKEN} is empty. Give it a value, or unset it to serve without a token.")
    if flags.corrections and not token:
        raise ValueError(f"--corrections needs {TOKEN} to be set, since they change the answers.")
    return token


def _resolve_address(flags: Namespace, has_token: bool) -> str:
    """Return the IP address of --host. An address that other machines can reach needs a token, or --open."""
    family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
    candidates = socket.getaddrinfo(flags.host or None, flags.port, family, flags=socket.AI_PASSIVE)
    *_, socket_address = candidates[0]
    address = str(socket_address[0])
    if not (has_token or flags.open or ipaddress.ip_address(address).is_loopback):
        raise ValueError(f"Anyone who can reach {address} could use this server. Set {TOKEN}, or else pass --open.")
    return address


SERVE = Command(
    "Answer requests over HTTP, with a saved model or a file of examples.",
    "--model router --port 8000",
    "model host port corrections probabilities min_confidence",
    add_flags,
    run,
)
