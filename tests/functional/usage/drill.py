"""A job whose second rank dies or raises in the middle of a step."""

import os
import signal
import sys

import torch

import rlcore

folder, failure = sys.argv[1:]
rlcore.init_distributed(pp=2, timeout=60)
print(f"pid {os.getpid()};", flush=True)
model = rlcore.wrap_ddp(rlcore.load_pretrained(folder))


def loss(scores, batch, totals):
    if batch["fails"].any():
        if failure == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ArithmeticError("the reward server is down")
    return rlcore.NLLLoss()(scores, batch, totals)


batch = {"input_ids": torch.ones(4, 8, dtype=torch.int64), "fails": torch.arange(4) == 1}
rlcore.megatron_forward_backward(model, batch, rlcore.LossPostProcessor(loss))
