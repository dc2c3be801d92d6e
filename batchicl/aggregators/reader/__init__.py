"""The reader, which is the default classifier. It fits up to 24 simple classifiers, and weighs their scores.

Those classifiers are the *probes*, and they do nearly all of the work. Most are ridge regressions, on the LM's latents
or on TF-IDF. Two small trained networks, the gate and the prefix LM, adjust the probes' weights, but seldom change an
answer: together they add 0.4 points of accuracy to the best fixed weighting, and lower the log loss from 0.560 to 0.531
(`docs/results.md`). They see scores and never latents, so the weights that ship in `weights/` serve any LM. The design
follows Bhatia et al. (2023) and Ding et al. (2024). The options `gate` and `prefix_lm` switch the networks off, and
`analysis.view_scores` returns the scores and the weights.

Before the probes run, two other small networks pick the passages of a query that are its message (`relevance.py`).
Afterwards, a query that equals an example gets that example's label (`prediction/rules.py`).

Terms:

- A *latent* is a vector of the LM's residual stream.
- The *cue* is the prompt's last token, at which the LM would start to write the label.
- A *band* is an eighth of the LM's blocks. The reader keeps nine depths: the eight bands, and the last block alone.
- The *states* of a text are its 18 band latents: at each depth, one at the cue and one averaged over the text. They
  have nothing to do with the *state* that an aggregator's `fit` returns, which here is a `ReaderState`.
- A text's *features* are its states, the LM's scores for the labels, and any sentence embeddings.
- A *wording* is a class's name or description. It is read as if it were a text, and joins the examples.
- A *view* is one recipe for scoring the classes from features, such as ridge regression on the cue's late bands.
- A *probe* is any view that has been fitted to a task's examples, whether or not it is a regression. It also gives
  *leave-one-out* (`loo`) scores: each example's, as if that example had not been fitted on.
- The *head* is all that maps features to logits: the probes, their weights, and any later adjustments. It needs no LM,
  so it is cheap to fit again on a part of the examples.
- The *gate* is the network that sets the views' weights for a task, from their leave-one-out scores. Saves fix an older
  name for it, so the option `trust_width` is its width, and `ReaderNetwork.trust` is the gate itself.
- The *prefix LM* is a small transformer over the probes' scores, which adjusts their weights for each query. It is not
  a language model: the name comes from its attention mask.
- The *mixture* is a Gaussian mixture over unlabelled texts. It gives a linear rule, whose scores join the logits.
- The *scope* of a text is the probability that any class fits it.

`ReaderAggregator.fit` (`aggregator.py`, with its options in `config.py`) runs these stages, and trains no network:

1. Read. A class-balanced few of the examples are cached as a shared `parallel` context. Then every example and wording
   is run as a query against that context, in which an example never sees itself (`features.py`).
2. Fit the head (`head.py`).
   a. If a teacher gave some labels, weigh down those that the other examples contradict (`doubtful.py`).
   b. Standardise the features, and fit a probe for each view (`ensemble.py`, `views.py`, `support.py`).
   c. Weigh the probes by their leave-one-out scores (`combiner.py`, which applies `network.py` and `gate.py`).
   d. Decide whether the classes are ordered, as ratings are (`ordinal.py`).
3. Prepare to tell a text's message from its greetings and footers (`relevance.py`).
4. If an adapter was trained for the task, blend the LM's own label scores into the head (`adapter_blend.py`).
5. Otherwise, given unlabelled texts, read them and add the mixture to the head (`unlabelled.py`). It is fitted in
   `subspaces.py`, `em.py` and `discriminants.py`, and its rule and weight are in `mixture.py`.
6. Read any off-topic texts, which sharpen the scope (`ood.py`).

`forward` then reads a query as in stage 1 and calls `Head.logits`. `cross_validation.py` repeats stage 2 for each fold.
"""
