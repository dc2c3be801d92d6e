"""What a save says of an aggregator's class and its LM, and how a receiver finds that class again."""

import os
import warnings
from pathlib import Path
from typing import Any

from batchicl.aggregators.registry import known, own_name
from batchicl.aggregators.sharing.excerpt import excerpt_for
from batchicl.aggregators.sharing.loading import LOADED, run_saved_code, saved_source
from batchicl.aggregators.sharing.sources import NotShareableError, distribution_of
from batchicl.aggregators.sharing.trial import check_excerpt
from batchicl.options import DEFAULT_MODEL
from batchicl.saved.folder import CODE, SavedFolder
from batchicl.saved.schema import AggregatorRecord, CodeRecord
from batchicl.task.inputs import WrongTypeError
from batchicl.utils.location import Location, ModelRecord, is_hub_name


def write_code(folder: Path, cls: type, include_code: bool) -> CodeRecord | None:
    """Write the code of a user's own class if it can be shared, and return what a receiver needs to know of it."""
    if _is_batchicls_own(cls):
        return None
    if cls.__module__ in LOADED:
        source, record = LOADED[cls.__module__]
        record = CodeRecord(class_name=cls.__name__, packages=record.packages)
    elif package := distribution_of(cls.__module__):
        return CodeRecord(class_name=cls.__name__, module=cls.__module__, packages=[package])
    elif not include_code:
        return CodeRecord(class_name=cls.__name__)
    else:
        try:
            excerpt = excerpt_for(cls)
            check_excerpt(excerpt)
        except Exception as error:  # whatever the user's code is like, a trained aggregator must still be saved
            reason = error if isinstance(error, NotShareableError) else f"reading it failed with {error!r}"
            warnings.warn(
                f"The code of {cls.__name__} was left out, so whoever loads this needs that class from you. The reason "
                f"is that {reason}.",
                stacklevel=2,
            )
            return CodeRecord(class_name=cls.__name__)
        source, record = excerpt.source, CodeRecord(class_name=cls.__name__, packages=excerpt.packages)
    if include_code:
        (folder / CODE).write_bytes(source.encode())
    return record


def find_class(saved: SavedFolder, record: AggregatorRecord, trust_remote_code: bool, offered: type | None) -> Any:
    """Return the class of a save's aggregator: the `offered` one if it has that name, or the registered one.

    Only if there is neither does the save's own code run, and then only with `trust_remote_code`.
    """
    cls = offered if offered and own_name(offered) == record.name else known().get(record.name)
    if cls:
        _warn_of_other_code(saved, cls)
        return cls
    if not (record.code and saved.has(CODE)):
        raise ValueError(
            f"{saved.location} uses the unknown aggregator {record.name!r}; the known ones are {list(known())}. "
            f"{_how_to_get(record.code)}"
        )
    if not trust_remote_code:
        raise ValueError(
            f"{saved.location} has its own code for the aggregator {record.name!r}. Read it at "
            f"{saved.location.address(CODE)}, and to run it, pass trust_remote_code=True (--trust-remote-code)."
        )
    return run_saved_code(saved, record.name, record.code)


def base_model_for(
    bound_to: ModelRecord | None, base_model: str | os.PathLike[str] | None, is_portable: bool
) -> ModelRecord:
    """Return the LM that the save of an aggregator alone names. `bound_to` is the LM of its weights, if known."""
    if base_model is None:
        if bound_to is None and not is_portable:
            raise ValueError(
                "This aggregator's weights belong to one LM, and it does not know which. Name that LM with "
                "base_model=, or after training, save module.to_model().aggregator. If the weights serve any LM, set "
                "portable = True in the class."
            )
        return bound_to or Location(DEFAULT_MODEL).record()
    if not isinstance(base_model, str | os.PathLike):
        raise WrongTypeError(f"base_model= takes an LM's Hub name or folder, not {type(base_model).__name__}.")
    name = os.fspath(base_model)
    if not is_hub_name(name) and not os.path.isdir(name):
        raise FileNotFoundError(f"There is no folder {name!r}, and that is no name for a model on the Hub.")
    named = Location(name).record()
    if bound_to is None:
        return named
    if named.name == bound_to.name:
        return bound_to
    if is_hub_name(bound_to.name):
        raise ValueError(f"This aggregator's weights belong to {bound_to.name!r}, not {name!r}. Leave base_model= out.")
    # The LM of a folder may be at another place for the receiver, where its sketches still tell it from others.
    return named.model_copy(update={"architecture": bound_to.architecture, "sketches": bound_to.sketches})


def _is_batchicls_own(cls: type) -> bool:
    return cls.__module__.startswith("batchicl.")


def _warn_of_other_code(saved: SavedFolder, cls: type) -> None:
    """Warn if a save has code, and the class that is used in its place is known to differ from it."""
    if not saved.has(CODE):
        return
    if cls.__module__ in LOADED:
        source, _ = LOADED[cls.__module__]
    elif _is_batchicls_own(cls) or distribution_of(cls.__module__):
        source = None
    else:
        try:
            source = excerpt_for(cls).source
        except Exception:  # a class whose source cannot be read still loads
            return
    if source != saved_source(saved):
        warnings.warn(
            f"{saved.location} is loaded with the class {cls.__module__}.{cls.__name__}, which has its aggregator's "
            f"name. That may not be the code that it was saved with, which is at {saved.location.address(CODE)}.",
            stacklevel=2,
        )


def _how_to_get(code: CodeRecord | None) -> str:
    if code and code.module:
        choice = f"{code.module}:{code.class_name}"
        return f"It needs the packages {code.packages}, and aggregator={choice!r} (--aggregator)."
    return "Install the package that has it, or name its code with --aggregator module:Class."
