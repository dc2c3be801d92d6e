"""Running the code that came with a save, which happens only if the caller trusts it."""

import linecache
import sys
from threading import RLock
from types import ModuleType
from typing import Any

from batchicl.aggregators.registry import REMOTE_PREFIX
from batchicl.saved.folder import CODE, SavedFolder
from batchicl.saved.schema import CodeRecord
from batchicl.utils.hashing import digest_of

# Each module that came with a save has its source and its record here, so that it can be saved again.
LOADED: dict[str, tuple[str, CodeRecord]] = {}
_LOCK = RLock()


def saved_source(saved: SavedFolder) -> str:
    """Return the text of a save's code, after checking it against its checksum. It is not run."""
    content = saved.content(CODE)
    with saved.error_context(CODE):
        return content.decode().replace("\r\n", "\n")


def run_saved_code(saved: SavedFolder, name: str, record: CodeRecord) -> Any:
    """Run a save's code, and return what it defines under the class's name, or None. `name` is the aggregator's.

    The module is named by its content, so two saves never clash, and the same code runs only once.
    """
    source = saved_source(saved)
    module_name = REMOTE_PREFIX + digest_of(source, name)
    with _LOCK:
        if module_name not in LOADED:
            try:
                run_as_module(source, module_name)
            except ImportError as error:
                needs = f" It needs the packages {record.packages}." if record.packages else ""
                raise ValueError(f"The code in {saved.location} cannot be imported: {error}.{needs}") from error
            LOADED[module_name] = source, record
    return getattr(sys.modules[module_name], record.class_name, None)


def run_as_module(source: str, name: str) -> ModuleType:
    """Run source code as a new module, which stays in `sys.modules`, where dataclasses and pickle look for it.

    The text is run from memory, so it is the very text that was checked, whatever happens to the file.
    """
    module = ModuleType(name)
    module.__file__ = f"{name}/{CODE}"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    sys.modules[name] = module
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
