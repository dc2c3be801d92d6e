"""Renaming an adapter for another class of the same checkpoint: the one with the vision tower, or the one without."""

from typing import Any, NamedTuple

from torch import Tensor

# PEFT puts this before the name of each weight.
PEFT_PREFIX = "base_model.model."
# A text model lies at one of these paths: beside a vision tower, there before transformers 5, or by itself.
_TEXT_PATHS = ("model.language_model.", "language_model.model.", "model.")
# Before transformers 5, the head of a model with a vision tower had this name.
_NESTED_HEAD = "language_model.lm_head"
_HEAD = "lm_head"


class _Move(NamedTuple):
    """A move takes the text model from one path to another."""

    source: str
    target: str

    def renamed(self, name: str) -> str | None:
        """Return the new name of a module or a weight, or None if it belongs to a tower, which no text reaches."""
        if name.startswith(self.source):
            return self.target + name.removeprefix(self.source)
        if name.startswith((_HEAD, _NESTED_HEAD)):
            return name.removeprefix("language_model.")
        return None

    def renamed_ending(self, ending: str) -> str:
        """Return the new form of a setting that matches the end of a name, and may hold part of the path."""
        return self.renamed(ending) or ending.removeprefix("language_model.")


def rename_for(lm: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the adapter's weights under this LM's names, and change its `config` to match.

    If the adapter was made for the LM's own class, the result is `weights` itself.
    """
    source = _text_path([name.removeprefix(PEFT_PREFIX) for name in weights])
    target = _text_path([name for name, _ in lm.named_parameters()])
    if source is None or target is None or source == target or not hasattr(config, "target_modules"):
        return weights
    move = _Move(source, target)
    _rename_settings(lm, config, move)
    new_names = {name: move.renamed(name.removeprefix(PEFT_PREFIX)) for name in weights}
    return {PEFT_PREFIX + new_name: weights[name] for name, new_name in new_names.items() if new_name}


def _text_path(names: list[str]) -> str | None:
    for path in _TEXT_PATHS:
        if any(name.startswith((f"{path}layers.", f"{path}embed_tokens.")) for name in names):
            return path
    return None


def _rename_settings(lm: Any, config: Any, move: _Move) -> None:
    """Replace the config's patterns by the modules that they matched, since a regular expression cannot be renamed."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    way_back = _Move(move.target, move.source)
    old_names = {name: way_back.renamed(name) for name, _ in lm.named_modules()}
    if config.target_modules:
        targets = {new: old for new, old in old_names.items() if old and check_target_module_exists(config, old)}
        config.target_modules = set(targets)
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        for setting in ("rank_pattern", "alpha_pattern"):
            if values := getattr(config, setting, None):
                keys = {new: get_pattern_key(values, old) for new, old in targets.items()}
                of_modules = {new: values[key] for new, key in keys.items() if key in values}
                of_parameters = {move.renamed_ending(key): values[key] for key in values if key not in keys.values()}
                setattr(config, setting, of_modules | of_parameters)
    for setting in ("modules_to_save", "target_parameters"):
        if endings := getattr(config, setting, None):
            setattr(config, setting, [move.renamed_ending(ending) for ending in endings])
