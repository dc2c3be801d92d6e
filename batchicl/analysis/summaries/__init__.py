"""What a file holds. `building.py` has the steps, `summary.py` the result, and `report/` shows it."""
