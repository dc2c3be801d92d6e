"""Aggregators, which turn what a language model (LM) makes of some labelled examples into predictions.

An aggregator is a `torch.nn.Module` with two methods. `fit(lm, examples)` reads the examples through the LM and
returns a *state*. `forward(lm, state, queries)` returns logits for new texts. Neither changes any weights, and the
order of the examples makes no difference. Most aggregators work on *latents*, the vectors of the LM's residual stream.
`batchicl.protocol` describes the `lm`, the `examples` and the `queries`.

**A model's `fit`** (`run_fit` in `lm_predictor.py`):

1. The examples are worded by the task's template, tokenised, and put in an order that depends only on their content.
2. `Aggregator.fit` reads them through the LM, and returns its state.
3. A predictor is made from the LM, the aggregator and that state. Given unlabelled texts, it may answer them at once,
   to estimate each class's share.

**A model's `predict`** (`answer` and `score_by_passages` in `prediction/predictor.py`):

1. If the aggregator `uses_passages`, each text is split into passages, which are read to find the message among any
   greetings and footers.
2. `Aggregator.forward` scores the text, or the selected part. `assess` is called instead if more than logits is wanted.
3. The prior is added, and if the aggregator `uses_exact_matches`, a text that equals an example gets its label.

In generation, `forward` is called once for each new token. Spans come from `TaggerAggregator.extract`.

**The aggregators:**

- `reader/` is the default for classes. It fits ridge probes to the examples' latents, and weighs their scores.
- `nearest.py` is the default for generation. It prompts the LM with the few examples that suit each query.
- `tagger/` is the default for spans. It fits ridge probes to each word's latents.
- `mean.py` is Batch-ICL. It runs a query after each example, and averages the latents into the zero-shot pass.
- `attention.py` is `mean` with a learned weight for each example. It must be trained for its LM.
- `bayes.py` adds up each example's effect on the LM's log-probabilities. It is the shortest, so read it first.

**The shared files:**

- `base.py` has the interface, `Aggregator`.
- `capabilities.py` has the class attributes by which an aggregator says what it serves.
- `registry.py` maps names to classes, including those of installed packages, and `choice.py` builds the chosen one.
- `holdout.py` chooses class-balanced subsets of the examples, and runs leave-one-out on them.
- `probes.py` has the solvers for ridge and logistic regression.
- `lm_helpers.py` finds the block at a share of the depth, and normalises the LM's scores.

**To add an aggregator** (`docs/library/write-an-aggregator.md` has a whole one):

1. Subclass `Aggregator`, and decorate the class with `@register("name")`.
2. Put any options in a dataclass, and name that as `config_class`. Set `kinds` and `contexts` to what it supports.
3. Write `fit`. Keep all that comes from the examples in the state, and none of it on the module. Respect
   `examples.weights`, and choose any subset by `examples.ranks`, never by position.
4. Write `forward`, which runs the queries with `lm.run` and returns logits [queries, candidates].
5. Pass `aggregator="name"` or an instance to `AutoBatchICL.from_pretrained`. To make it part of batchicl, import it in
   this file. `tests/aggregators/test_invariants.py` then checks it along with the others.
"""

from batchicl.aggregators.attention import AttentionAggregator
from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.bayes import BayesAggregator
from batchicl.aggregators.mean import MeanAggregator
from batchicl.aggregators.nearest import NearestAggregator
from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.registry import register
from batchicl.aggregators.tagger.aggregator import TaggerAggregator

__all__ = [
    "Aggregator",
    "AttentionAggregator",
    "BayesAggregator",
    "MeanAggregator",
    "NearestAggregator",
    "ReaderAggregator",
    "TaggerAggregator",
    "register",
]
