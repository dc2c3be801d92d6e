"""The files that a run leaves for its user: the saved model, and the examples to give to it."""

import json
import shlex
from pathlib import Path

from batchicl.aggregators import Aggregator
from batchicl.saved.folder import EXAMPLES, SavedFolder
from batchicl.train import one_task
from batchicl.train.task_module import TaskModule
from batchicl.utils.files import write_whole
from batchicl.utils.location import Location


def check_replaceable(folder: Path, run_digests: list[str]) -> None:
    """Raise an error if `folder` holds a model other than this run's own earlier result.

    `run_digests` has as many of the run's digests as are known so far.
    """
    saved = SavedFolder.find(Location(str(folder))) if folder.is_dir() else None
    if not saved:
        return
    saved_digests = saved.config.training.run if saved.config.training else []
    if saved.has(EXAMPLES):
        held = "a fitted model"
    elif saved_digests[: len(run_digests)] != run_digests:
        held = "the model of another run"
    else:
        return
    raise FileExistsError(
        f"{folder} holds {held}, which this run would replace. Move it, or train into another folder with "
        "--trainer.default_root_dir."
    )


def save_examples(data: TaskModule, path: Path) -> Path | None:
    """Write a single task's rows in a form that needs no flags, and return the path. Return None for several tasks.

    The rows go beside the model and not into it, so that sharing the model shares no text.
    """
    if len(data.train_tasks) != 1:
        return None
    is_the_input = data.file and Path(data.file).resolve() == path.resolve()
    if not is_the_input:
        (task,) = data.train_tasks
        rows = one_task.as_examples(task, data.usable_rows(task))
        records = [text | {"label": label} for text, label in zip(rows.texts, rows.labels, strict=True)]
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        write_whole(path, content.encode(errors="replace"))
    return path


def next_command(aggregator: Aggregator, data: TaskModule, model: Path, examples: Path | None) -> str:
    """Return the command that puts the saved model to use."""
    command = data.train_tasks[0].kind.method if data.train_tasks else "predict"
    flags = ["--model", str(model), "--examples", str(examples or "YOUR_EXAMPLES")]
    flags += ["--input", "YOUR_FILE", "--output", "answers.csv"]
    cls = type(aggregator)
    if not cls.__module__.startswith("batchicl."):
        module_name = cls.__module__.replace("__main__", "YOUR_MODULE")
        flags += ["--aggregator", f"{module_name}:{cls.__name__}"]
    return f"batchicl {command} {shlex.join(flags)}"
