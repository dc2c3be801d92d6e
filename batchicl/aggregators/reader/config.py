"""The reader's options, and the ones that its shipped weights were trained with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from batchicl.aggregators.reader.adapter_blend import BlendRecord
from batchicl.aggregators.reader.views import standard_views
from batchicl.protocol import Context
from batchicl.utils.location import CONFIG
from batchicl.utils.records import read_json, validate

SHIPPED = Path(__file__).with_name("weights")
CONTEXTS: tuple[Context, ...] = ("parallel", "zero_shot", "one_shot")


@dataclass(frozen=True)
class ReaderConfig:
    """The reader takes these options."""

    context: Literal["auto", "parallel", "zero_shot", "one_shot"] = "auto"
    """Texts are read in this context. "auto" is "parallel" where the model supports it, and otherwise "zero_shot"."""
    context_tokens: int | None = None
    """The parallel context shows the LM at most this many tokens of examples. The default is 1,024, or up to 2,048
    where that is needed for 16 examples."""
    width: int = 32
    """The prefix LM, which is the small transformer that weighs the views for each query, has this width."""
    layers: int = 1
    """The prefix LM has this many layers."""
    heads: int = 2
    """The prefix LM has this many attention heads."""
    trust_width: int = 32
    """The gate that weighs the views for each task has this width. With 0, there is no gate."""
    gate: bool = True
    """If false, the gate is switched off, for an ablation. Every task then starts from the fixed weights."""
    prefix_lm: bool = True
    """If false, the prefix LM is switched off, for an ablation. All queries of a task then have the same weights."""
    passages: bool = True
    """If true, the passages that bear on the task decide. Otherwise all of a text counts alike."""
    exact_matches: bool = True
    """If true, a text that equals an example gets that example's label."""
    ordered_numbers: bool = True
    """If true, labels that are numbers count as ordered, where the examples bear that out."""
    prior: Literal["balanced", "examples"] = "balanced"
    """The default prior applies when the caller of `fit` names none. Training on one task makes it "examples"."""
    scope_scale: float = 1.5
    """The scope's log-odds are Platt-scaled with this slope, for texts of which few are off topic. The slope and
    `scope_bias` were chosen on tuning tasks, for the calibration of `confidence`."""
    scope_bias: float = 3.5
    """The scope's Platt scaling has this intercept."""
    adapter_blend: dict[str, Any] | None = field(default=None, repr=False)
    """Training an adapter sets this `BlendRecord`, which says how its label scores join the reader's logits."""
    views: list[dict[str, Any]] = field(default_factory=standard_views, repr=False)
    """The weights were trained on these views, each given by its name, version and options."""

    def __post_init__(self) -> None:
        contexts = ("auto", *CONTEXTS)
        if self.context not in contexts:
            raise ValueError(f"context must be one of {contexts}, not {self.context!r}.")
        if self.prior not in ("balanced", "examples"):
            raise ValueError(f"The reader's own prior is 'balanced' or 'examples', not {self.prior!r}.")
        for name in ("gate", "prefix_lm"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.adapter_blend is not None:
            validate(BlendRecord, self.adapter_blend, "The reader's option 'adapter_blend'")
        if self.context_tokens is not None and self.context_tokens < 0:
            raise ValueError(f"context_tokens must not be negative, but is {self.context_tokens}.")


def shipped_sizes() -> dict[str, Any]:
    """Return the options that a reader must have for the shipped weights to fit it."""
    options = read_json(SHIPPED / CONFIG)["aggregator"]["options"]
    return {name: options[name] for name in ("width", "layers", "heads", "trust_width", "views")}
