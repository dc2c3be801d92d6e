"""The refusal of a checkpoint that lacks weights, for which transformers would put in random ones."""

from collections.abc import Collection, Mapping
from typing import Any

from batchicl.utils.location import Location

# What `torch.compile` puts before the name of each weight of the model that it wraps.
_COMPILED_PREFIX = "_orig_mod."


def check_lm_weights(lm: Any, report: Mapping[str, Any], location: Location) -> None:
    """Refuse an LM by the `report` that transformers gives on loading it. A tied weight is not reported as missing."""
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, wanted = mismatched[0]
        raise ValueError(
            f"The checkpoint in {location} does not fit its configuration: {name} has the shape {list(found)}, "
            f"and not {list(wanted)}."
        )
    # A buffer that is missing is computed again, so only parameters count.
    missing = {name for name, _ in lm.named_parameters(remove_duplicate=False) if name in report["missing_keys"]}
    if getattr(lm, "peft_config", None) and not hasattr(lm, "hf_device_map"):
        # For a folder that also has an adapter, the report is of the adapter alone.
        missing |= _unloaded(lm)
    advice = ""
    if any(_COMPILED_PREFIX in name for name in report["unexpected_keys"]):
        advice = f" Its names have {_COMPILED_PREFIX!r}, so save the model as it was before torch.compile."
    _refuse_missing(missing, location, advice)


def check_encoder_weights(model: Any, location: Location) -> None:
    """Refuse a sentence encoder that lacks weights, other than BERT's pooler, which is unused and often left out."""
    _refuse_missing([name for name in _unloaded(model) if not name.startswith("pooler.")], location)


def _unloaded(model: Any) -> set[str]:
    """Name the parameters that did not come from the checkpoint, where the loader's report is not to be had."""
    flag = "_is_hf_initialized"
    if not getattr(model, flag, False):  # the flag is private to transformers, and a later release may drop it
        return set()
    return {name for name, weight in model.named_parameters() if not getattr(weight, flag, False)}


def _refuse_missing(names: Collection[str], location: Location, advice: str = "") -> None:
    if names:
        raise ValueError(
            f"The checkpoint in {location} lacks {len(names):,} of the weights that its configuration needs, such as "
            f"{min(names)}, so its answers would be random.{advice}"
        )
