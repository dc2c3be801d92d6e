"""Sharing the source of a user's own aggregator.

`records.py` puts the class in a save, and finds it again. `excerpt.py` cuts the class out of its script or notebook,
with the help of `sources.py` and `values.py`. `trial.py` checks the excerpt, and `loading.py` runs it for a receiver
who trusts it.
"""
