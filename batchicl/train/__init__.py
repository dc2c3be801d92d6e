"""Training aggregators with Lightning."""

from batchicl.train.run import train

__all__ = ["train"]
