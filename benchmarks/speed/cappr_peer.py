"""CAPPr with its prefix cache, in a process of its own because it needs an older transformers.

The first line of input sets it up. Each further line is a list of prompts, and gets their labels' indices in reply.
"""

import json
import sys

import torch
from cappr.huggingface.classify import cache_model, predict_proba
from transformers import AutoModelForCausalLM, AutoTokenizer

# With all labels at once, the copies of the prefix would take tens of gigabytes.
LABELS_A_BATCH = 8

name, dtype, device, prefix, labels = json.loads(sys.stdin.readline())
lm = AutoModelForCausalLM.from_pretrained(name, torch_dtype=getattr(torch, dtype.removeprefix("torch."))).to(device)
cached = cache_model((lm, AutoTokenizer.from_pretrained(name)), prefix, logits_all=False)
print("null", flush=True)
for line in sys.stdin:
    options = {"show_progress_bar": False, "batch_size": 1, "batch_size_completions": LABELS_A_BATCH}
    print(json.dumps(predict_proba(json.loads(line), labels, cached, **options).argmax(1).tolist()), flush=True)
