"""What the JSON files of a saved model must hold, and how those of earlier formats are brought up to date."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 3


@dataclass(frozen=True)
class OrNull:
    shape: Any


# A shape is a type, a dict of shapes for keys that must be there, a list of one shape for every item, or a tuple of
# shapes for a list of just that length. A key that ends in "?" may be left out.
_NUMBER = int | float
_LABEL = str | _NUMBER
CONFIG_SHAPE = {
    "base_model": {
        "name": str,
        "revision": str | None,
        "subfolder": str | None,
        "architecture?": str,
        "sketches?": (OrNull((int | float,) * 8),) * 2,
    },
    "settings": {
        "route?": str,
        "chat?": bool | None,
        "batch_tokens?": int | None,
        "blocks?": str | None,
        "dtype?": str | None,
    },
    "tokenizer": OrNull({"sample": [int], "chat_template": str | dict | None}),
    "encoder": OrNull({"name": str, "revision": str | None}),
    "aggregator": OrNull({"name": str, "options": dict, "choices": dict}),
    "task": OrNull(
        {
            "kind": str,
            "instruction": str,
            "template": str,
            "list_labels": int | None,
            "classes": [_LABEL],
            "label_names": [(_LABEL | None, str)],
            "descriptions": [(_LABEL, str)],
            "schema": dict | None,
        }
    ),
    "training?": OrNull(
        {"measured_on": str, "measures": [(str, *[int | float] * 3)], "minutes": _NUMBER, "kept": bool, "run?": [str]}
    ),
    "state?": OrNull(
        {
            "made_with": dict,
            "trials": {"choice": (str, str), "why_not_parallel": str | None, "segmented": bool},
            "tried_with": [str],
        }
    ),
    "files": [str],
    "checksums": dict,
}
EXAMPLES_SHAPE = {
    "texts": [dict],
    "labels": [_LABEL | list | dict],
    "label_dtype": str | None,
    "unlabelled?": [dict],
    "off_topic?": [dict],
    "prior?": str | list | None,
    "unlabelled_summary?": OrNull({"digest": str, "wordings": [str]}),
    "promise?": OrNull({"precision": _NUMBER, "threshold": _NUMBER, "answered": _NUMBER}),
    "calibration?": OrNull(
        {
            "precision": _NUMBER,
            "rows": [([str], [_LABEL], _NUMBER | None)],
            "threshold": OrNull({"threshold": _NUMBER, "answered": _NUMBER, "identity": dict}),
        }
    ),
}


# Readers in format 1 did not list their views. These are the ones that they had.
_BROAD = [5, 6, 6, 7, 7, 11, 13, 15, 16]
_RIDGES = [(states, 0.3, 2.0) for states in ([3, 4], [5], [6], [7, 8], [9, 10], [11, 12, 13], [14, 15, 16])]
FORMAT_1_VIEWS = [
    *(
        {"view": "ridge", "version": 1, "states": states, "penalty": penalty, "wording_weight": weight}
        for states, penalty, weight in [*_RIDGES, (_BROAD, 0.1, 2.0), (_BROAD, 3.0, 2.0), (_BROAD, 0.3, 1e-3)]
    ),
    *({"view": "wording", "version": 1, "states": states} for states in ([6, 7], [13, 14, 15, 16])),
    *({"view": "opinion", "version": 1, "all_tokens": all_tokens} for all_tokens in (False, True)),
]


def current_config(config: Any, path: Path) -> dict[str, Any]:
    check_shape(config, {"format": int, "base_model": dict}, path)
    if config["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {config['format']}, but this batchicl reads up to {FORMAT}. Upgrade batchicl."
        )
    if config["format"] == 1:
        base_model = config["base_model"] | {"subfolder": None}
        config = config | {"tokenizer": None, "encoder": None, "checksums": {}, "base_model": base_model}
    if isinstance(config.get("task"), dict):
        config = config | {"task": {"descriptions": [], "schema": None} | config["task"]}
    check_shape(config, CONFIG_SHAPE, path)
    if "architecture" in config["base_model"]:
        check_shape(config, {"base_model": {"sketches": list}}, path)
    return config


def check_shape(data: Any, shape: Any, path: Path | str, place: str = "") -> None:
    if isinstance(shape, OrNull):
        return None if data is None else check_shape(data, shape.shape, path, place)
    kind = dict if isinstance(shape, dict) else list if isinstance(shape, list | tuple) else shape
    if not isinstance(data, kind) or (isinstance(shape, tuple) and len(data) != len(shape)):
        raise ValueError(f"{path} is damaged: {place or 'its content'} is of the wrong kind.")
    if isinstance(shape, dict):
        for key, inner in shape.items():
            name = key.removesuffix("?")
            within = f"{place}.{name}".lstrip(".")
            if name in data:
                check_shape(data[name], inner, path, within)
            elif name == key:
                raise ValueError(f"{path} is damaged: it lacks {within}.")
    elif kind is list and shape is not list:
        for at, item in enumerate(data):
            check_shape(item, shape[at % len(shape)], path, f"{place}[{at}]")
