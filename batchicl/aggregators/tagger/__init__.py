"""The tagger, which is the default for spans. It fits ridge regressions to each word's latents.

It only marks stretches of a text, so it cannot give a value that the text lacks. The regressions do nearly all of the
work. A small trained network refines their scores. It sees no latents, so the weights that ship in
`boundaries.safetensors` serve any LM.

Terms:

- A *latent* is a vector of the LM's residual stream. A word's latents are taken at its last token, at four depths.
- A *word* is a run of letters or of digits, or any other single sign. A *span* is a run of words with a class.
- A *window* is a stretch of words that the LM reads in one pass, bare, with no instruction or examples.
- A *term* is a lexical feature, such as a word's spelling or its neighbour's *shape* ("Xx" for "Paris").
- A *probe* is a simple model that is fitted to the examples, as in the reader. Here both are ridge regressions on
  latents and terms. A *reading* is what the probes make of one text's words.
- A word's three *tags* say whether it starts a span, ends one, and is within one. Its *potentials* are the nats for
  each tag in a conditional random field (CRF), which gives each possible span a probability.

`TaggerAggregator.fit` (`aggregator.py`) runs these stages, and trains no network:

1. Cut the examples into words and windows, and choose as many as the probes can take (`examples.py`).
2. Run the LM on the windows, for each word's latents (`windows.py`).
3. Fit one probe for the tags, shared by all classes, and another for a span's class (`probes.py`).
4. Calibrate the final scores, by cross-validation on the examples (`calibration.py`).

`TaggerAggregator.extract` then reads a new text with the probes. The network and the CRF (`boundaries.py`) propose
spans, the second probe gives each a class, and of spans that overlap the best is kept.
"""
