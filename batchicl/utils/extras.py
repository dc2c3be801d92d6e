"""Optional dependencies."""

from importlib.metadata import distributions
from importlib.util import find_spec

# Each extra has its purpose, as messages word it, and the modules that it installs.
_EXTRAS = {
    "datasets": ("Reading a Hugging Face data set", ("datasets",)),
    "json": ("Generating JSON", ("jsonschema", "llguidance")),
    "plots": ("Plotting", ("matplotlib",)),
    "serve": ("The server", ("fastapi", "uvicorn")),
    "teacher": ("A chat model as a teacher", ("openai", "httpx2")),
    "train": ("Training", ("lightning", "jsonargparse", "matplotlib")),
}
# The light package has no torch, and offers only some of the extras.
_LIGHT = "batchicl-light"
_LIGHT_EXTRAS = ("serve",)


class MissingExtraError(ImportError, ValueError):
    """An optional dependency is not installed. As a ValueError too, the commands report it without a traceback."""


def missing(extra: str) -> str | None:
    """Return a message with the command that installs an extra, or None if the extra is installed."""
    purpose, modules = _EXTRAS[extra]
    if all(map(find_spec, modules)):
        return None
    return f"{purpose} needs an extra: {_install_command(extra)}"


def _install_command(extra: str) -> str:
    install_full = f"pip install 'batchicl[{extra}]'"
    is_light = any(distributions(name=_LIGHT))
    if not is_light:
        return install_full
    if extra in _LIGHT_EXTRAS:
        return f"pip install '{_LIGHT}[{extra}]'"
    # The two packages share their files, so one must not be installed over the other.
    return f"pip uninstall {_LIGHT} && {install_full}"


def require(extra: str) -> None:
    """Raise a `MissingExtraError` unless the extra is installed."""
    if message := missing(extra):
        raise MissingExtraError(message)
