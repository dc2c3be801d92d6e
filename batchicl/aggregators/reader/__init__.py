"""The reader, which is the default classifier. It fits linear probes to the LM's latents, and weighs their scores.

The ridge probes do nearly all of the work. Two small trained networks, a gate and a prefix-LM transformer, adjust the
probes' weights, but seldom change an answer: together they add 0.4 points of accuracy to the best fixed weighting, and
lower the log loss from 0.560 to 0.531 (`docs/results.md`). They see scores and never latents, so the weights that ship
in `weights/` serve any LM. The design follows Bhatia et al. (2023) and Ding et al. (2024).

Terms:

- A *latent* is a vector of the LM's residual stream.
- The *cue* is the prompt's last token, at which the LM would start to write the label.
- A *band* is an eighth of the LM's blocks. A *state* is a text's mean latent in one band (or in the last block), taken
  either at the cue or averaged over the text. A text's *features* are its states, the LM's scores for the labels, and
  any sentence embeddings.
- A *wording* is a class's name or description. It is read as if it were a text, and joins the examples.
- A *view* is one recipe for scoring the classes from features, such as ridge regression on the cue's late bands.
- A *probe* is a view that has been fitted to a task's examples. It also gives *leave-one-out* (`loo`) scores: each
  example's, as if that example had not been fitted on.
- The *head* is all that maps features to logits: the probes, their weights, and any later adjustments. It needs no LM,
  so it is cheap to fit again on a part of the examples.
- The *gate* is the network that sets the views' weights for a task, from their leave-one-out scores.
- The *mixture* is a Gaussian mixture over unlabelled texts. It gives a linear rule, whose scores join the logits.
- The *scope* of a text is the probability that any class fits it.

`ReaderAggregator.fit` (`aggregator.py`, with its options in `config.py`) runs these stages, and trains no network:

1. Read. The LM runs each example and wording, with a class-balanced few of the other examples in its context
   (`features.py`).
2. Fit the head (`head.py`).
   a. Standardise the features, and fit a probe for each view (`ensemble.py`, `views.py`, `support.py`).
   b. Weigh the probes by their leave-one-out scores (`combiner.py`, which applies `network.py` and `gate.py`).
   c. Decide whether the classes are ordered, as ratings are (`ordinal.py`).
3. Prepare to tell a text's message from its greetings and footers (`relevance.py`).
4. If an adapter was trained for the task, blend the LM's own label scores into the head (`adapter_blend.py`).
5. Otherwise, given unlabelled texts, read them and add the mixture to the head (`unlabelled.py`). It is fitted in
   `subspaces.py`, `em.py` and `discriminants.py`, and its rule and weight are in `mixture.py`.
6. Read any off-topic texts, which sharpen the scope (`ood.py`).

`forward` then reads a query as in stage 1 and calls `Head.logits`. `cross_validation.py` repeats stage 2 for each fold.
"""
