"""Training aggregators with Lightning. Nothing outside this package imports it."""
