"""Top-k and top-p logprobs on a real model's logits, forward, against sorting."""

import codecs
import contextlib
import math

import torch
from torch import Tensor

import rlcore

from .measure import Contender, Row, compare, device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def by_sorting(logits: Tensor, targets: Tensor, sampling: rlcore.Sampling) -> Tensor:
    values = logits.sort(descending=True).values
    if sampling.top_k:
        threshold = values[:, sampling.top_k - 1, None]
    else:
        last_kept = (values.float().softmax(1).cumsum(1) < sampling.top_p).sum(1, keepdim=True)
        threshold = values.gather(1, last_kept)
    logprobs = logits.float().masked_fill(logits < threshold, -math.inf).log_softmax(1)
    return logprobs.gather(1, targets[:, None])[:, 0]


@torch.no_grad()
def run() -> list[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with contextlib.redirect_stdout(None):
        import this  # English prose that every Python has
    ids = AutoTokenizer.from_pretrained(MODEL)(codecs.decode(this.s, "rot13"), return_tensors="pt").input_ids[:, :128]
    real = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids).logits[0]
    real = real.repeat(8 if device().type == "cuda" else 2, 1)
    # The wider vocabulary puts different positions' logits side by side.
    wide = torch.cat([real.log_softmax(1).roll(shift, 0) for shift in range(4)], 1)[:, :151936]
    rows = []
    for logits in (x.to(device(), torch.bfloat16).contiguous() for x in (real, wide)):
        targets = logits.argmax(1)
        for name, sampling in (("top_k=50", rlcore.Sampling(top_k=50)), ("top_p=0.95", rlcore.Sampling(top_p=0.95))):
            rows += case(f"{len(logits)} x {logits.shape[1]}, {name}", logits, targets, sampling)
    return rows


def case(title: str, logits: Tensor, targets: Tensor, sampling: rlcore.Sampling) -> list[Row]:
    contenders = {
        "rlcore": Contender(lambda: rlcore.token_logprobs(logits, targets, sampling=sampling).logprobs),
        "sorting": Contender(lambda: by_sorting(logits, targets, sampling)),
    }
    expected = by_sorting(logits[:64], targets[:64], sampling)
    torch.testing.assert_close(contenders["rlcore"].run()[:64], expected, atol=5e-3, rtol=0)
    return compare(title, contenders, 5, warm=logits.is_cuda)
