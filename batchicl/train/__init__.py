"""Training of aggregators and LoRA adapters, with Lightning."""

from batchicl.utils.extras import require

require("train")

from batchicl.train.run import train  # noqa: E402

__all__ = ["train"]
