"""Answer requests over HTTP, with a saved model."""

import ipaddress
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from functools import partial

from batchicl.cli.flags import add_generation_flags, add_label_flags, add_model_flags, model_options
from batchicl.format.location import is_hub_name
from batchicl.utils.extras import require

TOKEN = "BATCHICL_TOKEN"


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = f"If {TOKEN} is set, /predict, /generate and /extract need it as a bearer token."
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--open", action="store_true", help=f"serve other machines without {TOKEN}")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--queue", type=int, default=4096, metavar="N", help="most waiting texts (default: %(default)s)"
    )
    add_label_flags(parser.add_argument_group("answers of /predict"))
    add_generation_flags(parser.add_argument_group("answers of /generate"))
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    require("serve")
    if flags.queue < 1 or not 0 <= flags.port < 2**16:
        raise ValueError("--queue must be at least 1, and --port from 0 to 65535.")
    if (token := os.environ.get(TOKEN)) == "":
        raise ValueError(f"{TOKEN} is empty. Give it a value, or unset it to serve without a token.")
    family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
    address = socket.getaddrinfo(flags.host or None, flags.port, family, flags=socket.AI_PASSIVE)[0][4][0]
    if not (token or flags.open or ipaddress.ip_address(address).is_loopback):
        raise ValueError(f"Anyone who can reach {address} could use this server. Set {TOKEN}, or else pass --open.")
    import uvicorn

    from batchicl.aggregators.base import check_has_scope, resolve
    from batchicl.cli.output import OutputColumns, OutputOptions
    from batchicl.cli.serving.app import SHUTDOWN_SECONDS, application
    from batchicl.learner import Learner
    from batchicl.options import LoadOptions
    from batchicl.saved.source import Source

    source = Source.find(flags.model, LoadOptions(**model_options(flags)))
    if (task := source.task()) is None:
        raise ValueError(f"{flags.model} holds no examples. Fit it, call save_pretrained, and serve that folder.")
    options = OutputOptions.of(flags)
    options.check(task, partial(check_has_scope, resolve(source.aggregator() or "auto", task.kind, task.extras)))
    with socket.create_server((address, flags.port), family=family) as listener:  # a port in use shows at once
        host, port = listener.getsockname()[:2]
        # Connections inherit it. Without it, each reply on one that is kept alive waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        learner = Learner.load(source)
        task = source.on_lm(task, learner.engine.backbone)
        calibration = None if flags.no_promise else learner.calibration_for(task)
        name = flags.model if is_hub_name(flags.model) else os.path.basename(os.path.abspath(flags.model))
        app = application(
            OutputColumns(learner.calibrated(learner.fit_saved(task), calibration), options), flags.queue, token, name
        )
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
        uvicorn.Server(config).run([listener])
