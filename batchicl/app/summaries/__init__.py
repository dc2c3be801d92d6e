"""Summaries of a file. `building.py` has the steps, `summary.py` has the result, and `report/` shows it."""
