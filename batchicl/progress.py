"""Progress bars that appear only when the work turns out to be long."""

from tqdm.auto import tqdm

SECONDS_BEFORE_SHOWING = 2.0


def progress_bar(total: int, description: str, unit: str, *, enabled: bool, leave: bool = True) -> tqdm:
    return tqdm(
        total=total, desc=description, unit=unit, disable=not enabled, leave=leave, delay=SECONDS_BEFORE_SHOWING
    )
