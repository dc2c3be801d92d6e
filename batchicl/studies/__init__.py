"""Evaluation, explanations, and the studies from the papers. Users reach them through `batchicl.analysis`."""
