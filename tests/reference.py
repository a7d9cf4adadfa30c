"""The ops in plain PyTorch, by sorting, in any precision."""

import math

import torch


def distribution(logits, sampling=None, softcap=None, support=None):
    """Returns scaled logits, truncated logprobs, untruncated logprobs and entropy."""
    scaled = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    scaled = scaled / (sampling.temperature if sampling else 1)
    kept, raw = scaled, logits.detach()
    if support is not None:
        in_support = (support[..., None] == torch.arange(logits.shape[-1])).any(-2)
        kept, sampling = kept.masked_fill(~in_support, -math.inf), None
    if sampling and sampling.top_k:
        kept = kept.masked_fill(raw < raw.topk(min(sampling.top_k, raw.shape[-1])).values[..., -1:], -math.inf)
    if sampling and sampling.top_p < 1:
        values, order = raw.sort(descending=True)
        reached = kept.detach().double().softmax(-1).gather(-1, order).cumsum(-1) >= sampling.top_p
        kept = kept.masked_fill(raw < values.gather(-1, reached.int().argmax(-1, keepdim=True)), -math.inf)
    logprobs = kept.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)
    return scaled, logprobs, scaled.log_softmax(-1), entropy


def scores(logits, targets, mask=None, sampling=None, softcap=None, support=None):
    """Logprobs, untruncated logprobs and entropy, for targets [..., K]."""
    mask = torch.ones_like(targets[..., 0], dtype=torch.bool) if mask is None else mask
    logits, support = (None if x is None else x.masked_fill(~mask[..., None], 0) for x in (logits, support))
    _, logprobs, untruncated, entropy = distribution(logits, sampling, softcap, support)
    picks = [x.gather(-1, targets * mask[..., None]).masked_fill(~mask[..., None], 0) for x in (logprobs, untruncated)]
    return *picks, entropy.masked_fill(~mask, 0)


def gradients(outputs, upstream, inputs):
    """A target of probability 0 passes no gradient."""
    upstream = [grad.to(out.dtype).masked_fill(out.isneginf(), 0) for out, grad in zip(outputs, upstream)]
    return torch.autograd.grad(outputs, inputs, upstream)


def assert_as_accurate(actual, plain, exact):
    """The largest error is within twice that of plain PyTorch, plus one ulp of the largest value."""
    assert actual.dtype == plain.dtype and actual.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(actual[~finite].double(), exact[~finite])
    if finite.any():
        error, allowed = ((x.double() - exact)[finite].abs().max() for x in (actual, plain))
        assert error <= 2 * allowed + torch.finfo(actual.dtype).eps * exact[finite].abs().max()
