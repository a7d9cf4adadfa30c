"""Torch's two FlashAttention operators for the CPU, so that it can take the varlen path.

They stand behind the real operators, so the installed torch checks the arguments. They demand what the CUDA kernels
demand, and round where those round.
"""

import collections
import contextlib
import itertools
import math
from unittest import mock

import torch


@contextlib.contextmanager
def flash_on_cpu():
    """Yields a count of the calls, as "forward" and "backward"."""
    calls = collections.Counter()

    def counted(name, kernel):
        def run(*args, **options):
            calls[name] += 1
            return kernel(*args, **options)

        return run

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("rlcore._attention._flash._has_flash_attention", lambda _: True),
    ):
        library.impl("_flash_attention_forward", counted("forward", _forward), "CPU")
        library.impl("_flash_attention_backward", counted("backward", _backward), "CPU")
        yield calls


def _forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, **options):
    assert not dropout and not debug_mask
    output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=_wide(query))
    for rows, columns, scores in _runs(query, key, value, cu_q, cu_k, max_q, max_k, causal, **options):
        logsumexp[:, rows] = scores.logsumexp(2)
        probabilities = scores.softmax(2).to(query.dtype).double()
        output[rows] = torch.einsum("hqk,khd->qhd", probabilities, _for_each_head(value[columns], query))
    return output, logsumexp, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _backward(grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **options):
    """As the kernel does, it trusts `output` and `logsumexp`, and computes no softmax of its own."""
    assert not dropout and grad.dtype == output.dtype == query.dtype and grad.shape == output.shape == query.shape
    assert logsumexp.is_contiguous() and logsumexp.dtype == _wide(query)
    assert logsumexp.shape == (query.shape[1], len(query))
    grad_query = torch.empty_like(query)
    grad_key, grad_value = (key.new_empty(len(key), *query.shape[1:]) for _ in range(2))
    for rows, columns, scores in _runs(query, key, value, cu_q, cu_k, max_q, max_k, causal, **options):
        upstream = grad[rows].double()
        keys, values = (_for_each_head(x[columns], query) for x in (key, value))
        probabilities = (scores - logsumexp[:, rows, None]).exp()
        centred = torch.einsum("qhd,khd->hqk", upstream, values) - (upstream * output[rows]).sum(2).T[..., None]
        grad_scores = (probabilities * centred).to(query.dtype).double() * options["scale"]
        grad_query[rows] = torch.einsum("hqk,khd->qhd", grad_scores, keys)
        grad_key[columns] = torch.einsum("hqk,qhd->khd", grad_scores, query[rows].double())
        grad_value[columns] = torch.einsum("hqk,qhd->khd", probabilities.to(query.dtype).double(), upstream)
    return grad_query, *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (grad_key, grad_value))


def _runs(query, key, value, cu_q, cu_k, max_q, max_k, causal, *, scale, window_size_left, window_size_right):
    """Yields each run's queries and keys as slices, and its masked scores, [heads, queries, keys]."""
    assert key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert window_size_right == 0 and causal == (window_size_left < 0)
    for x in (query, key, value):
        assert x.ndim == 3 and x.dtype == query.dtype and x.shape[2] == query.shape[2] and x.stride(2) == 1
        assert x.shape[2] <= 192 or x.shape[2] == 256
        assert not any(step % 8 for step in (x.shape[2], x.stride(0), x.stride(1), x.storage_offset()))
    for edges, longest, x in ((cu_q, max_q, query), (cu_k, max_k, key)):
        assert edges.dtype == torch.int32 and edges.is_contiguous()
        assert edges[0] == 0 and edges[-1] == len(x) and edges.diff().min() > 0 and edges.diff().max() == longest
    for (a, b), (c, d) in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True):
        distance = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)  # from the lower right
        hidden = (distance < 0) | (distance > (math.inf if causal else window_size_left))
        scores = torch.einsum("qhd,khd->hqk", query[a:b].double(), _for_each_head(key[c:d], query)) * scale
        yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -math.inf)


def _for_each_head(keys, query):
    return keys.double().repeat_interleave(query.shape[1] // keys.shape[1], 1)


def _wide(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)
