"""Optional dependencies."""

from importlib.util import find_spec

_EXTRAS = {
    "datasets": ("Reading a Hugging Face data set", ("datasets",)),
    "json": ("Generating JSON", ("jsonschema", "llguidance")),
    "plots": ("Plotting", ("matplotlib",)),
    "serve": ("The server", ("fastapi", "uvicorn")),
    "train": ("Training", ("lightning", "jsonargparse", "matplotlib")),
}


class MissingExtraError(ImportError, ValueError):
    """Also a ValueError, which the commands report without a traceback."""


def missing(extra: str) -> str | None:
    """If the extra is not installed, a message with the command that installs it."""
    purpose, modules = _EXTRAS[extra]
    return None if all(map(find_spec, modules)) else f"{purpose} needs an extra: pip install 'batchicl[{extra}]'"


def require(extra: str) -> None:
    if message := missing(extra):
        raise MissingExtraError(message)
