"""The model card, which is the README.md of a saved model."""

import json
import textwrap
from typing import Any

from huggingface_hub import ModelCardData
from tabulate import tabulate

from batchicl.saved.folder import CODE, EXAMPLES, STATE, TRAINED_ROWS
from batchicl.saved.schema import CodeRecord, Config, TrainingRecord
from batchicl.task.kinds import KINDS, TaskKind
from batchicl.utils.location import ADAPTER_WEIGHTS, ModelRecord, is_hub_name

CARD = "README.md"
MARK = "<!-- batchicl writes this card at each save. Delete this line to keep your edits. -->"
# An option that takes this many characters, such as the reader's list of views, is shown only in the config. It is a
# rough choice, not tuned.
_LONG_OPTION = 200


def model_card(config: Config, name: str) -> str:
    """Return the card, in Markdown, of the model that is loaded by this `name`.

    Whatever the user wrote appears only in indented code blocks, where no markup is read.
    """
    kind = _shown_kind(config)
    metadata = ModelCardData(
        library_name="batchicl",
        base_model=config.base_model.name if is_hub_name(config.base_model.name) else None,
        pipeline_tag=kind.pipeline,
        tags=["few-shot", "in-context-learning"],
    )
    parts = [f"---\n{metadata.to_yaml()}\n---", MARK, "# A batchicl model", _summary(config)]
    parts += _notes_on_texts(config)
    parts += _notes_on_code(config)
    parts.append(_code_block(_usage(config, kind, name)))
    if config.training:
        parts += ["## Training", _code_block(training_table(config.training))]
    parts += ["## Settings", _code_block(json.dumps(_settings(config), indent=2, ensure_ascii=False))]
    return "\n\n".join(parts) + "\n"


def training_table(figures: TrainingRecord) -> str:
    """Return a Markdown table of the measures before and after training, with a line on how the run ended."""
    rows = []
    for name, before, after, margin in figures.measures:
        digits = ".3f" if name.endswith("loss") else ".1f"
        change = after - before
        rows.append([name, f"{before:{digits}}", f"{after:{digits}}", f"{change:+{digits}}", f"±{margin:{digits}}"])
    titles = [figures.measured_on, "before", "after", "change", "margin of error"]
    kept = "The trained weights were kept." if figures.kept else "The weights from before training were kept."
    minutes = f"The run took {figures.minutes:.1f} minutes."
    return f"{tabulate(rows, titles, 'github', disable_numparse=True)}\n\n{minutes} {kept}"


def _shown_kind(config: Config) -> TaskKind:
    """Return the saved task's kind, or else one that the aggregator serves."""
    if config.task:
        return KINDS[str(config.task.kind)]
    served = config.aggregator.kinds if config.aggregator else ()
    return KINDS[served[0] if served and "classification" not in served else "classification"]


def _summary(config: Config) -> str:
    if student := config.student:
        summary = (
            f"This student is a small model that needs no LM. {student.describe_figure()} It has the base model's "
            "tokenizer and weights that derive from its embeddings."
        )
        if student.trained_rows:
            summary += " It also has a short hash of each of the teacher's examples."
        if student.has_labelled_rows:
            summary += " It has a short hash of each labelled text that it learned from."
        return summary
    summary = (
        "It learns a task from a few examples, in any order. The base model is downloaded separately, under its own "
        "licence."
    )
    if ADAPTER_WEIGHTS in config.files:
        summary += (
            " A LoRA adapter for it is included, in PEFT's format. An adapter can memorise the rows that it was "
            "trained on."
        )
    return summary


def _notes_on_texts(config: Config) -> list[str]:
    """Return a paragraph on each file that holds the user's texts, or something that derives from them."""
    if EXAMPLES in config.files:
        notes = [f"Its examples, and any off-topic texts or calibration rows, are in `{EXAMPLES}`."]
    else:
        notes = ["It holds no file of examples."]
    if STATE in config.files:
        notes.append(f"`{STATE}` has what the LM made of them, from which they could be recovered.")
    if TRAINED_ROWS in config.files:
        notes.append(f"`{TRAINED_ROWS}` has a short hash of each text that was trained on.")
    return notes


def _code_of(config: Config) -> CodeRecord | None:
    return config.aggregator.code if config.aggregator else None


def _notes_on_code(config: Config) -> list[str]:
    """Return a paragraph on what a receiver needs for an aggregator that is not built in."""
    code = _code_of(config)
    if code is None:
        return []
    if CODE in config.files:
        need = f"It is in `{CODE}`, which `trust_remote_code=True` runs on your machine, so read that file first."
    elif code.module:
        need = "It is not included, but is part of the package that is named below."
    else:
        need = "It is not included. Get the class from its author, and name its module in place of `their_module`."
    return [f"**Its aggregator needs code that is not part of batchicl.** {need}"]


def _usage(config: Config, kind: TaskKind, name: str) -> str:
    """Return the Python code that loads the model and uses it."""
    loader = "Student" if config.student else "AutoBatchICL"
    lines = [f"from batchicl import {loader}", ""]
    arguments = repr(name)
    if code := _code_of(config):
        if code.packages:
            lines.insert(0, f"# This needs the packages: {', '.join(code.packages)}")
        choice = f"{code.module or 'their_module'}:{code.class_name}"
        arguments += ", trust_remote_code=True" if CODE in config.files else f", aggregator={choice!r}"
    lines.append(f"model = {loader}.from_pretrained({arguments})")
    if EXAMPLES not in config.files and not config.student:
        stated_kind = "" if config.task or kind.name == "classification" else f", kind={kind.name!r}"
        lines.append(f"model.fit(texts, labels{stated_kind})  # your own examples")
    lines.append(f"model.{kind.method}(new_texts)")
    return "\n".join(lines)


def _settings(config: Config) -> dict[str, Any]:
    """Return the parts of the config that the card shows."""
    settings: dict[str, Any] = {
        "base_model": _public_name(config.base_model),
        "encoder": _public_name(config.encoder) if config.encoder else None,
        "aggregator": None,
        "task": None,
    }
    if config.aggregator:
        options = {key: value for key, value in config.aggregator.options.items() if len(str(value)) < _LONG_OPTION}
        settings["aggregator"] = {"name": config.aggregator.name, "options": options}
    if config.task:
        settings["task"] = {key: getattr(config.task, key) for key in ("kind", "instruction", "template", "classes")}
    return settings


def _public_name(model: ModelRecord) -> dict[str, Any]:
    """Return a model's name and revision. A local path is withheld, since it would tell of the user's machine."""
    return {"name": model.name if is_hub_name(model.name) else "a local folder", "revision": model.revision}


def _code_block(text: str) -> str:
    return textwrap.indent(text, "    ")
