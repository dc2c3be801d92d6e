"""From the files of earlier formats to those of the current one. No other module knows a format's number."""

from typing import Any

import numpy as np

from batchicl.task.inputs import as_several
from batchicl.task.sentences import SharedSentences, sentences

FORMAT = 5

Json = dict[str, Any]

# Readers in format 1 did not list their views. These are the ones that they had.
_BROAD = [5, 6, 6, 7, 7, 11, 13, 15, 16]
_RIDGES = [(states, 0.3, 2.0) for states in ([3, 4], [5], [6], [7, 8], [9, 10], [11, 12, 13], [14, 15, 16])]
_FORMAT_1_VIEWS = [
    *(
        {"view": "ridge", "version": 1, "states": states, "penalty": penalty, "wording_weight": weight}
        for states, penalty, weight in [*_RIDGES, (_BROAD, 0.1, 2.0), (_BROAD, 3.0, 2.0), (_BROAD, 0.3, 1e-3)]
    ),
    *({"view": "wording", "version": 1, "states": states} for states in ([6, 7], [13, 14, 15, 16])),
    *({"view": "opinion", "version": 1, "all_tokens": all_tokens} for all_tokens in (False, True)),
]


# For saves from before an option existed, the value that they need.
_EARLIER_OPTIONS: dict[str, Json] = {
    "attention": {"strength": 1.0},
    "reader": {
        "views": _FORMAT_1_VIEWS,
        "trust_width": 0,
        "passages": False,
        "exact_matches": False,
        "ordered_numbers": False,
        "scope_scale": 1.0,
        "scope_bias": 0.0,
    },
}
# From this many classes on, format 2 learned from guessed labels for its unlabelled texts.
_SELF_TRAINING_CLASSES = 8
_FORMAT_4_MIXTURE_STATES = [3, 4, 5, 6, 7, 8, 13, 14, 15, 16]


def migrate_config(config: Json) -> Json:
    """Its `format` stays, since the other files go by it."""
    if config["format"] == 1:
        config = config | {"tokenizer": None, "encoder": None, "checksums": {}}
    if config["format"] < 3 and _is_rendered_otherwise(config):
        config = config | {"state": None}
    if config["format"] < 4 and (aggregator := config.get("aggregator")):
        options = _EARLIER_OPTIONS.get(aggregator["name"], {}) | aggregator["options"]
        if aggregator["name"] == "reader" and (blend := options.pop("taught", None)):
            options["adapter_blend"] = {"lm" if key == "own" else key: value for key, value in blend.items()}
        config = config | {"aggregator": aggregator | {"options": options}}
    if config["format"] < 4 and (student := config.get("student")):
        config = config | {"student": student | {"precision_target": student.get("promise")}}
    return config


def migrate_examples(examples: Json, config: Json) -> Json:
    if config["format"] == 2 and (promise := examples.get("promise")):
        if examples.get("unlabelled") and config["task"]["kind"] == "classification":
            examples = examples | {"prior": examples.get("prior") or "balanced"}  # as that threshold was set
        threshold = promise | {"identity": _known_identity(config)} if _threshold_holds(examples, config) else None
        return examples | {"calibration": {"precision": promise["precision"], "rows": [], "threshold": threshold}}
    if config["format"] == 3 and (calibration := examples.get("calibration")) and calibration["rows"]:
        return examples | {"calibration": calibration | {"threshold": None}}  # headings were read in another way
    return examples


def migrate_unlabelled(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Formats 3 and 4 may hold a shift, which was taken off every query's features. It is no longer used.

    A mixture was fitted on shifted features, so its centre takes the shift over, and its scores stay as they were.
    """
    if "shift.0" in arrays and "mixture.0" in arrays:
        states = arrays["shift.0"].reshape(-1, arrays["shift.0"].shape[-1])  # [states, hidden]
        shift = np.concatenate([states[_FORMAT_4_MIXTURE_STATES].ravel(), arrays["shift.3"][0, 0]])
        arrays = arrays | {"mixture.0": arrays["mixture.0"] + shift}
    return {name: values for name, values in arrays.items() if not name.startswith("shift.")}


def migrate_tables(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A student of format 3 lists the `terms` that it knows, and has one more row for all others.

    Every text is familiar to it.
    """
    arrays = {"familiarity": np.array([0, 0, np.inf], np.float32)} | arrays
    for part in range(sum(name.endswith(".terms") for name in arrays)):
        terms = arrays.pop(f"{part}.terms")
        is_hashed = part % 3 < 2  # each field's third table has every token
        rows = np.full(2**18 if is_hashed else len(terms), len(terms))
        rows[terms] = np.arange(len(terms))
        arrays |= {name: arrays[name][rows] for name in (f"{part}.idf", f"{part}.coef")}
    return arrays


def _is_rendered_otherwise(config: Json) -> bool:
    """Chat templates now get a fixed date, and no open thought."""
    template = str((config.get("tokenizer") or {}).get("chat_template"))
    return bool(config["settings"].get("chat")) and ("strftime_now" in template or "<think>" in template)


def _known_identity(config: Json) -> Json:
    dtype = config["settings"].get("dtype")
    return config["state"]["made_with"] if config.get("state") else {"the dtype": dtype} if dtype else {}


def _threshold_holds(examples: Json, config: Json) -> bool:
    """Format 2 kept no rows to set it again on. It holds only where those would be answered as they were."""
    unlabelled = [value for text in examples.get("unlabelled", ()) for value in text.values()]
    numbers: dict[str, int] = {}
    members = [
        tuple(numbers.setdefault(repr(each), len(numbers)) for each in as_several(label))
        for label in examples["labels"]
    ]
    shared = SharedSentences.find([tuple(text.values()) for text in examples["texts"]], members)
    return not (
        _is_rendered_otherwise(config)
        or examples.get("prior") == "unlabelled"
        or any(shared.of_fields)
        or any(len(sentences(text)) > 1 for text in unlabelled)
        or (unlabelled and len(config["task"]["classes"]) >= _SELF_TRAINING_CLASSES)
    )
