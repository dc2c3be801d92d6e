"""Distillation into a linear model that needs no LM, and a cascade from it to the LM."""
