"""Attention under a dense mask, in float64, and how rlcore's is compared with it."""

import types

import numpy as np
import torch
from torch.testing import assert_close

from rlcore._attention import attend
from rlcore.batching import Alignment, MicrobatchLayout, Work, read_batch


def dense(query, key, value, mask, scale, window=None, sinks=None):
    """[tokens, heads, d]"""
    if window is not None:
        mask = mask & (mask.flip(1).cumsum(1).flip(1) <= window)
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    exps = (torch.einsum("qhd,khd->hqk", query.double(), key) * scale).exp() * mask
    total = exps.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", exps / total, value)


def layout_of(batch, cp=1, rank=0, device="cpu", work=Work.shared):
    rows, group = read_batch(batch), types.SimpleNamespace(size=lambda: cp, rank=lambda: rank)
    options = {"packed": True, "alignment": Alignment.of(cp, 1), "cp_group": group, "device": torch.device(device)}
    return MicrobatchLayout(rows, work(rows), np.arange(len(rows)), **options)


def visible(layout):
    """[places, places], from the rows' paths alone. Padding sees itself here, and is not compared."""
    mask = torch.eye(len(layout._placement.column), dtype=torch.bool)
    for path in map(torch.from_numpy, layout._placement.paths):
        mask[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    return mask


def inputs(places, size=8, value_size=8, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(places, 1, 4, size), (places, 1, 2, size), (places, 1, 2, value_size)]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def compare_with_dense(batch, cp, tolerance=1e-10, work=Work.shared, device="cpu", window=None, sinks=False, **options):
    for rank in range(cp):
        layout = layout_of(batch, cp, rank, device, work)
        runs = layout.runs()
        own, real = runs.cp_places[rank], torch.from_numpy(~layout.padding[0])
        query, key, value = tensors = inputs(runs.pack_length, device=device, **options)
        extra = {"window": window, "sinks": query.new_tensor([-1, 0, 0.5, 2], requires_grad=True) if sinks else None}
        tensors += [extra["sinks"]] * sinks
        scale = 0.3 * (8 / query.shape[3]) ** 0.5
        wanted = dense(query[:, 0], key[:, 0], value[:, 0], visible(layout).to(device), scale, **extra)[own][real]
        got = attend(query[own], key, value, runs, scale=scale, **extra)[real, 0].double()
        assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got)
        gradients = [torch.autograd.grad(output, tensors, upstream) for output in (got, wanted)]
        assert_close(*gradients, atol=4 * tolerance, rtol=tolerance)
