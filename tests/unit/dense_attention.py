"""Attention under a dense mask, in float64."""

import torch


def dense(query, key, value, mask, scale, window=None, sinks=None):
    """[tokens, heads, d]"""
    if window is not None:
        mask = mask & (mask.flip(1).cumsum(1).flip(1) <= window)
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    exps = (torch.einsum("qhd,khd->hqk", query.double(), key) * scale).exp() * mask
    total = exps.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", exps / total, value)
