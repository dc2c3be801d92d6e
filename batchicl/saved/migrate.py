"""From the files of earlier formats to those of the current one. No other module knows a format's number."""

from typing import Any

import numpy as np

from batchicl.task.inputs import as_several
from batchicl.task.sentences import SharedSentences, sentences

FORMAT = 5

Json = dict[str, Any]

# Readers in format 1 did not list their views. These are the ones that they had.
_BROAD_STATES = [5, 6, 6, 7, 7, 11, 13, 15, 16]
_NARROW_STATES = ([3, 4], [5], [6], [7, 8], [9, 10], [11, 12, 13], [14, 15, 16])
# A ridge view has its states, its penalty and the weight of the wordings.
_RIDGES = [
    *((states, 0.3, 2.0) for states in _NARROW_STATES),
    (_BROAD_STATES, 0.1, 2.0),
    (_BROAD_STATES, 3.0, 2.0),
    (_BROAD_STATES, 0.3, 1e-3),
]
_FORMAT_1_VIEWS = [
    *(
        {"view": "ridge", "version": 1, "states": states, "penalty": penalty, "wording_weight": weight}
        for states, penalty, weight in _RIDGES
    ),
    *({"view": "wording", "version": 1, "states": states} for states in ([6, 7], [13, 14, 15, 16])),
    *({"view": "opinion", "version": 1, "all_tokens": all_tokens} for all_tokens in (False, True)),
]

# A save from before an aggregator had one of these options needs this value for it.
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
# The mixture of formats 3 and 4 was fitted on these states.
_FORMAT_4_MIXTURE_STATES = [3, 4, 5, 6, 7, 8, 13, 14, 15, 16]
# A student of format 3 has this many tables for each field. The last is indexed by token, and the others by hash.
_FORMAT_3_TABLES_PER_FIELD = 3
_FORMAT_3_HASH_BUCKETS = 2**18


def migrate_config(config: Json) -> Json:
    """Return a config in the current format. Its `format` stays, since the other files are migrated by that number."""
    if config["format"] == 1:
        config = config | {"tokenizer": None, "encoder": None, "checksums": {}}
    if config["format"] < 3 and _is_rendered_otherwise(config):
        config = config | {"state": None}
    if config["format"] < 4:
        if aggregator := config.get("aggregator"):
            config = config | {"aggregator": _migrate_aggregator(aggregator)}
        if student := config.get("student"):
            config = config | {"student": student | {"precision_target": student.get("promise")}}
    aggregator = config.get("aggregator")
    if config["format"] < 5 and aggregator and aggregator["name"] == "attention":
        config = config | {"aggregator": aggregator | {"options": {"steer": False} | aggregator["options"]}}
    return config


def _migrate_aggregator(aggregator: Json) -> Json:
    """Give an aggregator from before format 4 the options that it lacks, and their current names."""
    options = _EARLIER_OPTIONS.get(aggregator["name"], {}) | aggregator["options"]
    if aggregator["name"] == "reader":
        blend = options.pop("taught", None)
        if blend:
            options["adapter_blend"] = {"lm" if key == "own" else key: value for key, value in blend.items()}
    return aggregator | {"options": options}


def migrate_examples(examples: Json, config: Json) -> Json:
    """Return an examples file in the current format. A threshold is dropped where it may no longer hold."""
    if config["format"] == 2 and examples.get("promise"):
        return _migrate_precision_target(examples, config)
    calibration = examples.get("calibration")
    if config["format"] == 3 and calibration and calibration["rows"]:
        # Format 3 read headings in another way, so the threshold is set again on its rows.
        return examples | {"calibration": calibration | {"threshold": None}}
    return examples


def _migrate_precision_target(examples: Json, config: Json) -> Json:
    """Turn the threshold that format 2 kept under "promise" into a calibration record with no rows."""
    target = examples["promise"]
    if examples.get("unlabelled") and config["task"]["kind"] == "classification":
        examples = examples | {"prior": examples.get("prior") or "balanced"}  # the threshold was set with that prior
    threshold = None
    if _threshold_holds(examples, config):
        threshold = target | {"identity": _known_identity(config)}
    return examples | {"calibration": {"precision": target["precision"], "rows": [], "threshold": threshold}}


def migrate_unlabelled(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a summary of unlabelled texts without the shift that formats 3 and 4 took off every query's features.

    A mixture was fitted on shifted features, so its centre takes the shift over, and its scores stay as they were.
    """
    if "shift.0" in arrays and "mixture.0" in arrays:
        states = arrays["shift.0"].reshape(-1, arrays["shift.0"].shape[-1])  # [states, hidden]
        shift = np.concatenate([states[_FORMAT_4_MIXTURE_STATES].ravel(), arrays["shift.3"][0, 0]])
        arrays = arrays | {"mixture.0": arrays["mixture.0"] + shift}
    return {name: values for name, values in arrays.items() if not name.startswith("shift.")}


def migrate_tables(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a student's tables in the current format, which has a row for every hash and every token.

    A student of format 3 lists the `terms` that it knows, and has one more row for all others. It also lacks a
    `familiarity`, and gets one by which every text is familiar.
    """
    arrays = {"familiarity": np.array([0, 0, np.inf], np.float32)} | arrays
    table_count = sum(name.endswith(".terms") for name in arrays)
    for table in range(table_count):
        terms = arrays.pop(f"{table}.terms")
        has_every_token = (table + 1) % _FORMAT_3_TABLES_PER_FIELD == 0
        size = len(terms) if has_every_token else _FORMAT_3_HASH_BUCKETS
        row_of_unknown = len(terms)
        rows = np.full(size, row_of_unknown)
        rows[terms] = np.arange(len(terms))
        arrays |= {name: arrays[name][rows] for name in (f"{table}.idf", f"{table}.coef")}
    return arrays


def _is_rendered_otherwise(config: Json) -> bool:
    """Tell whether the chat template gives other text from format 3 on, with a fixed date and no open thought."""
    template = str((config.get("tokenizer") or {}).get("chat_template"))
    return bool(config["settings"].get("chat")) and ("strftime_now" in template or "<think>" in template)


def _known_identity(config: Json) -> Json:
    """Return as much as a config of format 2 tells of the model that its threshold was set for."""
    dtype = config["settings"].get("dtype")
    if config.get("state"):
        return config["state"]["made_with"]
    return {"the dtype": dtype} if dtype else {}


def _threshold_holds(examples: Json, config: Json) -> bool:
    """Tell whether a threshold of format 2 still holds, since that format kept no rows to set it again on.

    It holds only where those rows would be answered as they were.
    """
    unlabelled = [value for text in examples.get("unlabelled", ()) for value in text.values()]
    class_numbers: dict[str, int] = {}
    members = [
        tuple(class_numbers.setdefault(repr(label), len(class_numbers)) for label in as_several(labels))
        for labels in examples["labels"]
    ]
    shared = SharedSentences.find([tuple(text.values()) for text in examples["texts"]], members)
    if _is_rendered_otherwise(config) or examples.get("prior") == "unlabelled":
        return False
    if any(shared.of_fields) or any(len(sentences(text)) > 1 for text in unlabelled):
        return False
    used_guessed_labels = bool(unlabelled) and len(config["task"]["classes"]) >= _SELF_TRAINING_CLASSES
    return not used_guessed_labels
