"""The reader's answers depend on the LM's latents.

The words of `coded` texts give their classes away, so the other tests' accuracy says nothing of the latents. Here every
view that reads anything else is silenced.
"""

import numpy as np
import pytest
import torch
from tiny import coded, wrap

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.features import Featuriser
from batchicl.aggregators.reader.views import LabelLogProbView, LexicalView


def accuracy(context):
    """Return the accuracy on new texts of three equally common classes."""
    model = wrap(aggregator=ReaderAggregator(context=context)).fit(*coded(18))
    texts, labels = coded(60, start=100)
    return np.mean(model.predict(texts) == np.array(labels))


@pytest.mark.parametrize("context", ["parallel", "zero_shot"])
def test_the_reader_learns_from_latents_alone_and_not_from_noise_in_their_place(context, monkeypatch):
    for view_class in (LexicalView, LabelLogProbView):
        monkeypatch.setattr(view_class, "applies", lambda view, features: False)
    assert accuracy(context) >= 0.9

    run = Featuriser._run
    generator = torch.Generator().manual_seed(0)

    def with_noise_for_latents(*arguments):
        states, label_scores, field_states = run(*arguments)
        return states.std() * torch.randn(states.shape, generator=generator), label_scores, field_states

    monkeypatch.setattr(Featuriser, "_run", with_noise_for_latents)
    assert accuracy(context) <= 0.5
