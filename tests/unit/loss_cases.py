"""The microbatch that the losses are tested on, and what is asserted of their results."""

import math

import torch
from torch.testing import assert_close

from rlcore import Totals
from tests.tiny import metric_value

MASK = torch.tensor([[0, 1, 1, 1, 0], [0, 0, 1, 0, 0], [0, 1, 1, 0, 1], [0, 0, 0, 0, 0]]).bool()
ROWS = [row.nonzero()[:, 0].tolist() for row in MASK[:3]]
TOTALS = Totals(10, 4)  # other microbatches hold the rest


def field(seed, spread=0.6):
    """Not finite wherever it is masked."""
    generator = torch.Generator().manual_seed(seed)
    values = -1 + spread * torch.randn(MASK.shape, generator=generator, dtype=torch.float64)
    return values.masked_fill(~MASK, math.inf if seed % 2 else math.nan)


def clip(x, low, high):
    return min(max(x, low), high)


def assert_same_value_and_gradients(got, wanted, inputs):
    assert_close(got, wanted)
    assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(wanted, inputs))


def assert_finite(metrics):
    assert all(math.isfinite(metric_value(metric)) for metric in metrics.values())
