"""Training aggregators with Lightning."""

import sys

from batchicl.train.on_latents import data as latent_data
from batchicl.train.on_latents import module as reader_module
from batchicl.train.run import train
from batchicl.train.through_lm import data as text_data
from batchicl.train.through_lm import module as lm_module

__all__ = ["train"]

# Users' configs may name a class by these paths, as did the config.yaml that a run wrote.
sys.modules[f"{__name__}.latent_data"], sys.modules[f"{__name__}.reader_module"] = latent_data, reader_module
sys.modules[f"{__name__}.text_data"], sys.modules[f"{__name__}.lm_module"] = text_data, lm_module
