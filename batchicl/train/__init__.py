"""Training of aggregators and LoRA adapters, with Lightning."""

from batchicl.utils.extras import require

require("train")

from batchicl.train.on_latents.fine_tuning import FineTuningData, FineTuningModule  # noqa: E402
from batchicl.train.on_latents.span_data import SpanEpisodes  # noqa: E402
from batchicl.train.on_latents.tagger import TaggerModule  # noqa: E402
from batchicl.train.run import train  # noqa: E402
from batchicl.train.through_lm.adapter import AdapterData, AdapterModule  # noqa: E402
from batchicl.train.through_lm.data import TextEpisodes  # noqa: E402
from batchicl.train.through_lm.module import LMModule  # noqa: E402

__all__ = [
    "AdapterData",
    "AdapterModule",
    "FineTuningData",
    "FineTuningModule",
    "LMModule",
    "SpanEpisodes",
    "TaggerModule",
    "TextEpisodes",
    "train",
]
