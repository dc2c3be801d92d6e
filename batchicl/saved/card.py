"""The model card."""

import json
import textwrap
from typing import Any

from huggingface_hub import ModelCardData
from tabulate import tabulate

from batchicl.saved.folder import EXAMPLES, STATE, TRAINED_ROWS
from batchicl.saved.schema import Config, TrainingRecord
from batchicl.task.kinds import KINDS
from batchicl.utils.location import ADAPTER_WEIGHTS, ModelRecord, is_hub_name

CARD = "README.md"
MARK = "<!-- batchicl writes this card at each save. Delete this line to keep your edits. -->"
_ADAPTER = (
    " A LoRA adapter for it is included, in PEFT's format. An adapter can memorise the rows that it was trained on."
)


def model_card(config: Config, name: str) -> str:
    """Whatever the user wrote appears only in indented code blocks, where no markup is read."""
    base, task = config.base_model, config.task
    kind = KINDS[str(task.kind) if task else "classification"]
    metadata = ModelCardData(
        library_name="batchicl",
        base_model=base.name if is_hub_name(base.name) else None,
        pipeline_tag=kind.pipeline,
        tags=["few-shot", "in-context-learning"],
    )
    loader = "Student" if config.student else "AutoBatchICL"
    usage = [f"from batchicl import {loader}", "", f"model = {loader}.from_pretrained({name!r})"]
    if EXAMPLES not in config.files and not config.student:
        usage.append("model.fit(texts, labels)  # your own examples")
    usage.append(f"model.{kind.method}(new_texts)")
    aggregator = config.aggregator
    # A long one, such as the reader's list of views, stays in the config.
    options = {key: value for key, value in (aggregator.options if aggregator else {}).items() if len(str(value)) < 200}
    settings = {
        "base_model": _public_name(base),
        "encoder": config.encoder and _public_name(config.encoder),
        "aggregator": aggregator and {"name": aggregator.name, "options": options},
        "task": task and {name: getattr(task, name) for name in ("kind", "instruction", "template", "classes")},
    }
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        MARK,
        "# A batchicl model",
        _summary(config),
        f"Its examples, and any off-topic texts or calibration rows, are in `{EXAMPLES}`."
        if EXAMPLES in config.files
        else "It holds no file of examples.",
        *(
            [f"`{STATE}` has what the LM made of them, from which they could be recovered."]
            if STATE in config.files
            else []
        ),
        *(
            [f"`{TRAINED_ROWS}` has a short hash of each text that was trained on."]
            if TRAINED_ROWS in config.files
            else []
        ),
        textwrap.indent("\n".join(usage), "    "),
        *(["## Training", textwrap.indent(training_table(config.training), "    ")] if config.training else []),
        "## Settings",
        textwrap.indent(json.dumps(settings, indent=2, ensure_ascii=False), "    "),
    ]
    return "\n\n".join(parts) + "\n"


def training_table(figures: TrainingRecord) -> str:
    """Markdown."""
    rows = []
    for name, before, after, margin in figures.measures:
        places = 3 if name.endswith("loss") else 1
        rows.append([name, *(f"{x:.{places}f}" for x in (before, after)), f"{after - before:+.{places}f}"])
        rows[-1].append(f"±{margin:.{places}f}")
    titles = [figures.measured_on, "before", "after", "change", "margin of error"]
    kept = "The trained weights were kept." if figures.kept else "The weights from before training were kept."
    minutes = f"The run took {figures.minutes:.1f} minutes."
    return f"{tabulate(rows, titles, 'github', disable_numparse=True)}\n\n{minutes} {kept}"


def _summary(config: Config) -> str:
    if student := config.student:
        return (
            "This student is a small model that needs no LM. It gave its teacher's answer on "
            f"{student.agreement:.0%} of {student.held_out:,} held-out texts. It has the base model's tokenizer "
            "and weights that derive from its embeddings."
            + (" It also has a short hash of each of the teacher's examples." if student.trained_rows else "")
        )
    return (
        "It learns a task from a few examples, in any order. The base model is downloaded separately, under its own "
        "licence." + _ADAPTER * (ADAPTER_WEIGHTS in config.files)
    )


def _public_name(model: ModelRecord) -> dict[str, Any]:
    """A path would tell of the user's machine."""
    return {"name": model.name if is_hub_name(model.name) else "a local folder", "revision": model.revision}
