"""Scores a plain transformers model, with no Megatron and no logits: python examples/score_transformers.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlcore

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids

hidden = model.model(ids).last_hidden_state
scores = rlcore.linear_logprobs(hidden[:, :-1], model.lm_head.weight, ids[:, 1:], entropy=True)
print(f"rlcore:       {-scores.logprobs.mean().item():.4f}")
print(f"transformers: {model(ids, labels=ids).loss.item():.4f}")
