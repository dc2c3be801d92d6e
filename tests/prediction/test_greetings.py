"""A quote is read where its sender adds only a greeting."""

import pytest

from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.splitting import Splitter
from batchicl.utils.feature_cache import FeatureCache

MESSAGE = "But the refund never came."
QUOTES = [
    f"On 3 May 2026 your colleague wrote:\nWe will refund the double charge.\n{MESSAGE}",
    f"-----Original Message-----\n{MESSAGE}",
    f"On Tue, 4 May 2021 at 09:12, Jo wrote:\n> {MESSAGE}",
    f"> {MESSAGE}",
]
GREETINGS = [
    "Hello.",
    "Hi team,",
    "Dear Sir or Madam,",
    "Guten Tag,",
    "FYI",
    "Dear customer service,",
    "Regards,\nJo",
    "Hi Anna,\n\nSee below.\n\nThanks,\nJo Smith",
]
MESSAGES = [
    "Unsubscribe",
    "Hi,\nUnsubscribe",
    "Hello, cancel my order.",
    "Thanks, that fixed it.",
    "Thanks!",
    "High fees.",
]


@pytest.mark.parametrize("quote", QUOTES)
@pytest.mark.parametrize("own", GREETINGS + MESSAGES)
def test_a_quote_decides_only_under_a_mere_greeting(own, quote):
    selector = PassageSelector([], Splitter((80,)))
    parts = selector.select([selector.splitter.split((f"{own}\n{quote}",))], FeatureCache()).parts
    assert any(MESSAGE in part for (part,) in parts) == (own in GREETINGS)
