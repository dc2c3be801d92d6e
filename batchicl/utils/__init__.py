"""Helpers that know nothing of tasks or models."""
