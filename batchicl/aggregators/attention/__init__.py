"""The `attention` aggregator: `mean` with learned weights, which may be negative (after Hong et al., 2024).

An example's *meta-gradient* is the change that it makes to a query's latent: the 1-shot latent less the zero-shot one.
`mean` adds the plain average of the meta-gradients. Here each counts more or less than that, in two steps:

1. `aggregator.py` has a small network, which gives each example a weight for each query. Its signals never include a
   label's index or depend on the LM's width, so the weights that ship serve any LM.
2. In classification, `steering.py` takes those weights as support for the examples' labels, and finds the mix of
   meta-gradients that gives each label its support.
"""

from batchicl.aggregators.attention.aggregator import AttentionAggregator

__all__ = ["AttentionAggregator"]
