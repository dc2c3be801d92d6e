"""How a model is loaded. `from_pretrained` has these keywords, and the commands' flags are made from them."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M"

# The reader may consult a sentence encoder besides the LM. Each default encoder is pinned to a commit.
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
# An encoder is the default from this many classes on. On tuning tasks, it gained with many classes and not with few.
ENCODER_CLASSES = 8
# From this share of unlabelled texts in languages that the examples lack, the multilingual encoder is the default.
# The share is a rough choice.
MULTILINGUAL_SHARE = 0.15
# Messages use these words for the tasks that get the default encoder.
ENCODER_TASKS = f"for {ENCODER_CLASSES} classes or more, or several fields"
# These values of `encoder` ask for no encoder.
NO_ENCODER = (False, "none")

ROUTES = ("auto", "packed", "cached", "plain")


def _option(default: Any, text: str, **flag: Any) -> Any:
    """Declare an option, with `text` as its help in the commands and the API reference.

    `flag` has keywords for argparse, and two more. `name` gives the flag another name, or with None leaves it out.
    With `is_path`, the flag names one file or folder, and so refuses a second.
    """
    return field(default=default, metadata={"help": text, **flag})


@dataclass(frozen=True)
class LoadOptions:
    """These options say where a model is loaded from, and how it is run. Each field's metadata has its help."""

    device: Any = _option(None, "such as cpu, cuda:1 or mps (default: the best at hand)")
    dtype: Any = _option(
        None,
        "of the LM's weights (default: the best for the device, with int8 for the reader on most CPUs)",
        choices=["auto", "float32", "bfloat16", "float16", "int8"],
    )
    encoder: str | os.PathLike[str] | Literal[False] | None = _option(
        None,
        f"a sentence encoder for the reader to consult, or none (default: MiniLM {ENCODER_TASKS})",
        is_path=True,
    )
    device_map: Any = _option(None, "as in transformers, in place of a device", name=None)
    revision: str | None = _option(None, "a branch, tag or commit on the Hub")
    # It has no flag, because other users can see a command line.
    token: str | bool | None = _option(None, "for the Hub (default: that of `hf auth login` or HF_TOKEN)", name=None)
    cache_dir: str | os.PathLike[str] | None = _option(
        None, "where downloads and the disk cache are kept", is_path=True
    )
    disk_cache: bool = _option(True, "the disk cache of your texts' features and answers", name="--no-disk-cache")
    subfolder: str | None = _option(None, "the model's folder within its repo", is_path=True)
    local_files_only: bool = _option(False, "use the cache, and never ask the Hub")
    trust_remote_code: bool = _option(False, "run the code that comes with a model, and kernels from the Hub")
    saved_wording: bool = _option(
        True, "a saved task's wording as the default for new examples", name="--no-saved-wording"
    )
    saved_examples: bool = _option(True, "fit the saved examples, if there are any", name=None)
    base_model: Any = _option(None, "where a saved model's LM is now; in Python, also a loaded LM", is_path=True)
    route: str = _option("auto", "how the LM is run (default: the fastest exact way)", choices=ROUTES)
    chat: bool | None = _option(
        None, "use the chat template (default: if the LM has learned one, except for the reader)"
    )
    batch_tokens: int | None = _option(None, "the most tokens in a batch; lower it to save memory", type=int)
    blocks: str | None = _option(None, "the path of the LM's list of blocks, such as model.layers, if it is not found")
    progress: bool = _option(True, "progress bars for long work", name="--quiet")
    model_kwargs: dict[str, Any] | None = _option(
        None, "any other keyword, such as quantization_config or attn_implementation, goes to transformers", name=None
    )

    def __post_init__(self) -> None:
        check_route(self.route)

    @property
    def lends_lm(self) -> bool:
        """This is true if `base_model` is an LM that the caller has loaded, and not a name."""
        return not isinstance(self.base_model, str | os.PathLike | None)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the default of each keyword that `from_pretrained` names."""
        return {option.name: option.default for option in fields(cls) if option.name != "model_kwargs"}

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Return the options for keywords of `from_pretrained`. Those that it does not name are for transformers."""
        named = {name: keywords.pop(name) for name in cls.defaults() if name in keywords}
        return cls(**named, model_kwargs=keywords or None)


def check_route(route: str) -> None:
    """Refuse a name that is not one of the `ROUTES`."""
    if route not in ROUTES:
        raise ValueError(f"route must be one of {list(ROUTES)}, not {route!r}.")


def takes_default_encoder(classes: int, field_count: int) -> bool:
    """Tell whether a task with this many classes and fields gets the sentence encoder by default.

    On tuning tasks, the encoder gains with many classes, and where fields are compared. Elsewhere it only costs time.
    """
    return classes >= ENCODER_CLASSES or field_count > 1
