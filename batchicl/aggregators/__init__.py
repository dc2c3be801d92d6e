"""Aggregators, which turn what a language model (LM) makes of some labelled examples into predictions.

An aggregator is a `torch.nn.Module` with two methods. `fit(lm, examples)` reads the examples through the LM and
returns a *state*, which may be any object. `forward(lm, state, queries)` returns logits for new texts. Neither changes
any weights. This whole aggregator scores each class by the cosine of a text's latent with the class's mean latent:

    from torch.nn.functional import normalize, one_hot

    from batchicl.aggregators import Aggregator, register
    from batchicl.protocol import Read

    @register("centroid")
    class CentroidAggregator(Aggregator):
        kinds = ("classification",)
        contexts = ("zero_shot",)

        def read(self, lm, queries):
            output = lm.run(queries, context="zero_shot", read=Read(layers=(lm.depth // 2,)))
            return normalize(output.latents[:, 0, -1])  # [queries, hidden], at the only layer and the last token

        def fit(self, lm, examples):
            members = one_hot(examples.targets).T * examples.weights  # [classes, examples]
            return normalize(members @ self.read(lm, examples.queries))

        def forward(self, lm, state, queries):
            return 20 * self.read(lm, queries) @ state.T  # the factor brings cosines to the size of logits

**Terms:**

- A *query* is a text to answer. A text has one *field* or several, such as a question and a passage.
- A *latent* is a vector of the LM's residual stream, at one block and one token.
- The *cue* is the prompt's last token, after which the LM would write the answer.
- The *candidates* are what is scored: the classes, or in generation the possible next tokens.
- The *label bias* is the LM's preference for some labels whatever the text, as a mean log-probability for each label.
- The *prior* is the classes' shares of real texts. Its logarithm is added to the logits.
- A text's *scope* is the probability that any class fits it.
- The *tuning tasks* are the data sets on which constants were chosen. They are apart from the evaluation tasks.

**Contexts.** A *context* is what the LM sees before a query, besides the task's instruction:

- `zero_shot`: no example.
- `one_shot`: one example. The query runs once after each example.
- `parallel`: many examples at once. Each is cached apart from the others, at the same positions, so they have no order.
  The query runs once, and attends to them all.
- `sequential`: examples in a row, as in an ordinary few-shot prompt.

**The `lm`** (`batchicl.protocol` has every member). Most aggregators need only `run`:

    output = lm.run(queries, context="zero_shot", read=Read(layers=(10, 20), last_tokens=3), score=True)
    output.latents  # [queries, 2 layers, 3 tokens, hidden]
    output.scores  # [queries, candidates], as log-probabilities

- In `one_shot`, both results have an axis of examples after that of the queries.
- `run(write=Write(...))` replaces latents during the pass, and `run(examples=indices)` shows only some examples.
- `run(exclude=mask)` takes a boolean mask [queries, examples] of the examples that a query must not see, such as
  itself in leave-one-out. In `one_shot`, those pairs are not run, and come back as zeros.
- `lm.encode(context)` caches the examples' keys and values now. It is optional, since `run` does that when it must.
- `lm.cached(keys, compute)` reuses the tensors that an earlier fit or a save has for those keys, and computes the rest.
- `lm.pieces(query)` cuts a query that is longer than the LM's window into parts that fit.
- `lm.why_not(context)` gives the reason that this LM cannot run a context, or None if it can.

**The `examples`** have these main attributes:

- `queries` holds their texts without the labels, so that an example can be run as a query.
- `targets` [examples] holds the right candidates, and `num_classes` is None in generation.
- `weights` [examples] says how much each counts. A weight of 0 leaves an example out.
- `text_ids` [examples] are equal for examples that have the same text.
- `ranks` [examples] are their places when sorted by a hash of their content, so the lowest few are a fair sample.

A model sorts the examples by that same hash, so the user's order never reaches `fit`, and ranks equal positions. That
sort is meant only to remove rounding noise. The invariance tests switch it off, and then only the ranks are free of the
user's order, which is why subsets are chosen by rank.

**A model's `fit`** (`run_fit` in `lm_predictor.py`):

1. The examples are sorted, worded by the task's template, and tokenised.
2. `Aggregator.fit` reads them through the LM, and returns its state.
3. A predictor is made from the LM, the aggregator and that state. Given unlabelled texts, it may answer them at once,
   to estimate each class's share.

**A model's `predict`** (`answer` and `score_by_passages` in `prediction/predictor.py`):

1. If the aggregator `uses_passages`, each text is split into passages, which are read to find the message among any
   greetings and footers.
2. `Aggregator.forward` scores the text, or the selected part. `assess` is called instead if the scope or the similarity
   to each example is wanted too.
3. The log prior is added, and if the aggregator `uses_exact_matches`, a text that equals an example gets its label.

In generation, `forward` is called once for each new token. The tagger is an exception: its spans come from
`TaggerAggregator.extract`, and its `forward` returns tag scores [words, 3] in place of logits.

**A model's `save_pretrained`** does not save the state. A save holds the aggregator's name, options and weights, the
code of a user's own class, the examples in plain text, and the cached features. Loading runs `fit` again, which those
features make quick. If that fit makes other `choices` than the saved one did, such as another layer, it runs a second
time with the saved choices.

**The aggregators:**

- `reader/` is the default for classes. It fits simple classifiers to the examples, and weighs their scores.
- `nearest.py` is the default for generation. It prompts the LM with the few examples that suit each query.
- `tagger/` is the default for spans. It fits ridge regressions to each word's latents.
- `mean.py` is Batch-ICL. It runs a query after each example, and averages the latents into the zero-shot pass.
- `attention/` is `mean` with a learned weight for each example.
- `bayes.py` adds up each example's effect on the LM's log-probabilities.

**The shared files:**

- `base.py` has the interface, `Aggregator`.
- `capabilities.py` has the class attributes by which an aggregator says what it serves.
- `registry.py` maps names to classes, including those of installed packages, and `choice.py` builds the chosen one.
- `sharing/` puts a user's own class in a save, and finds it again.
- `holdout.py` chooses class-balanced subsets of the examples, and runs leave-one-out on them.
- `probes.py` has the solvers for ridge and logistic regression.
- `lm_helpers.py` finds the block at a share of the depth, and normalises the LM's scores.

**To add an aggregator** (`docs/library/write-an-aggregator.md` also trains and installs one):

1. Subclass `Aggregator`, and decorate the class with `@register("name")`.
2. Put any options in a dataclass, and name that as `config_class`. Set `kinds`, since other kinds of task are refused.
   Set `contexts` too. It is not enforced, but if it lists `one_shot`, queries come in smaller batches.
3. Write `fit`. Keep all that comes from the examples in the state, and none of it on the module. Respect
   `examples.weights`, and choose any subset by `examples.ranks`.
4. Write `forward`, which returns logits [queries, candidates]. In generation, make the same calls of `lm.run` in the
   same order at every step, since the n-th call continues from the key-value cache of the last step's n-th call.
5. Pass `aggregator="name"` or an instance to `AutoBatchICL.from_pretrained`. To make it part of batchicl, import it in
   this file. `tests/aggregators/test_invariants.py` then checks it along with the others.
6. Share it with `save_pretrained` or `push_to_hub`, by itself or in a model. The class's source goes with it, and
   whoever loads it passes `trust_remote_code=True`.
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
