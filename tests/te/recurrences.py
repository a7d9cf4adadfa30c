"""Plain torch for the CUDA kernels under Megatron's recurrent layers, which cannot be built without them.

Like the real ones, these start afresh only where they are told that a sequence begins. So they show what the layers
pass on of a pack, and nothing about the kernels.
"""

import importlib
import itertools
import sys
import types

import torch
from torch.nn import functional

from tests.hybrid import IS_NEW


def install():
    """After Megatron's import."""
    kernels = {
        "HAVE_FLA": True,
        "HAVE_FLA_KDA": True,
        "HAVE_MAMBA_SSM": True,
        "causal_conv1d": convolve,
        "chunk_gated_delta_product": None,
        "chunk_gated_delta_rule": delta_rule,
        "chunk_gdn2": delta_rule,
        "chunk_kda": delta_rule,
        "l2norm": lambda x, **_: functional.normalize(x, dim=-1),
        "mamba_split_conv1d_scan_combined": mamba_scan,
        "is_causal_conv1d_min_version": lambda version: True,
        "is_mamba_min_version": lambda version: True,
        "ExtendedRMSNorm": lambda size, **_: torch.nn.RMSNorm(size),
        "tex": types.SimpleNamespace(thd_get_partitioned_indices=zigzag_places),
    }
    for name in ("gated_delta_net", "mamba_mixer", *["gated_delta_product"] * IS_NEW):
        importlib.import_module(f"megatron.core.ssm.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith(("megatron.core.ssm.gated_delta", "megatron.core.ssm.mamba", "megatron.core.ssm.packed")):
            vars(module).update(kernels)  # a failed import leaves some of these names undefined


def _bounds(length, cu_seqlens):
    ends = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    assert ends[0] == 0 and ends[-1] == length and ends == sorted(set(ends)), ends
    return list(itertools.pairwise(ends))


def convolve(x, weight, bias, cu_seqlens=None, **_):
    """x is [b, s, channels]."""

    def of_sequence(own):
        padded = functional.pad(own.transpose(1, 2), (weight.shape[1] - 1, 0))
        return functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).transpose(1, 2)

    parts = [of_sequence(x[:, start:end]) for start, end in _bounds(x.shape[1], cu_seqlens)]
    return functional.silu(torch.cat(parts, 1)), None


def _scan(query, key, value, decay, cu_seqlens):
    """Linear attention over [b, s, heads, d], whose state decays by a factor for each head."""
    outputs = []
    for start, end in _bounds(query.shape[1], cu_seqlens):
        state = 0
        for at in range(start, end):
            state = state * decay[:, at, :, None, None] + key[:, at, :, :, None] * value[:, at, :, None]
            outputs.append((query[:, at, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1)


def delta_rule(q, k, v, g, cu_seqlens=None, **gates):
    """One recurrence for all variants. Each gate only has to matter."""
    for gate in gates.values():
        if isinstance(gate, torch.Tensor) and gate.ndim > 2:
            v = v * gate.reshape(*v.shape[:3], -1).mean(3, keepdim=True)
    return _scan(q, k, v, (g.reshape(*v.shape[:3], -1).mean(3).tanh() + 3).sigmoid(), cu_seqlens), None


def mamba_scan(projected, conv_weight, conv_bias, dt_bias, A, *, D, headdim, ngroups, seq_idx, **_):
    heads, cu_seqlens = len(A), None
    if seq_idx is not None:
        cu_seqlens = functional.pad(seq_idx[0].unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0))
    gate, mixed, step = projected.split([heads * headdim, len(conv_weight), heads], 2)
    mixed, _ = convolve(mixed, conv_weight, conv_bias, cu_seqlens)
    x = mixed[..., : heads * headdim].unflatten(2, (heads, headdim))
    groups = mixed[..., heads * headdim :].unflatten(2, (2, ngroups, -1))
    key, query = groups.repeat_interleave(heads // ngroups, 3).unbind(2)
    step = functional.softplus(step + dt_bias)
    y = _scan(query, key, x * step[..., None], (step * A).exp(), cu_seqlens) + D[:, None] * x
    return y.flatten(2) * functional.silu(gate)


def zigzag_places(cu_seqlens, total, size, rank):
    chunks = [torch.arange(start, end).chunk(2 * size) for start, end in _bounds(total, cu_seqlens)]
    return torch.cat([own[index] for own in chunks for index in (rank, -1 - rank)])
