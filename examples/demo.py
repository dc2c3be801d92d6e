"""Routes support tickets, and shows that the order of the examples changes nothing.

The tickets beside this file are model-written and model-labelled.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from batchicl import AutoBatchICL

folder = Path(__file__).parent
examples = pd.read_csv(folder / "tickets_labelled.csv")
tickets = pd.read_csv(folder / "tickets_new.csv")
wording = {"instruction": "Classify the support ticket by topic.", "template": "Ticket: {text}\nTopic: {label}"}

model = AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-360M")
probabilities = model.fit(examples.text, examples.label, **wording).predict_proba(tickets.text)
print(f"\n{len(examples)} examples, {model.aggregator_.name} aggregator, {model.route} route\n")
for text, row in zip(tickets.text, probabilities, strict=True):
    print(f"{model.classes_[row.argmax()]:<10} {row.max():.2f}  {text}")

shuffled = examples.sample(frac=1, random_state=0)
again = model.fit(shuffled.text, shuffled.label, **wording).predict_proba(tickets.text)
print(f"\nLargest change in any probability after shuffling the examples: {np.abs(again - probabilities).max()}")
