"""Optional dependencies."""

from importlib.metadata import distributions
from importlib.util import find_spec

_EXTRAS = {
    "datasets": ("Reading a Hugging Face data set", ("datasets",)),
    "json": ("Generating JSON", ("jsonschema", "llguidance")),
    "plots": ("Plotting", ("matplotlib",)),
    "serve": ("The server", ("fastapi", "uvicorn")),
    "train": ("Training", ("lightning", "jsonargparse", "matplotlib")),
}
_LIGHT, _LIGHT_EXTRAS = "batchicl-light", ("serve",)


class MissingExtraError(ImportError, ValueError):
    """Also a ValueError, which the commands report without a traceback."""


def missing(extra: str) -> str | None:
    """If the extra is not installed, a message with the command that installs it."""
    purpose, modules = _EXTRAS[extra]
    if all(map(find_spec, modules)):
        return None
    command = f"pip install 'batchicl[{extra}]'"
    if any(distributions(name=_LIGHT)):
        # The two packages share their files, so one must not be installed over the other.
        command = (
            f"pip install '{_LIGHT}[{extra}]'" if extra in _LIGHT_EXTRAS else f"pip uninstall {_LIGHT} && {command}"
        )
    return f"{purpose} needs an extra: {command}"


def require(extra: str) -> None:
    if message := missing(extra):
        raise MissingExtraError(message)
