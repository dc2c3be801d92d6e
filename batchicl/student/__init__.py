"""Distillation into a small model that needs no LM, and a cascade from it to the LM."""
