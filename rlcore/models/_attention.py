"""Causal attention for packed and context-parallel sequences, on torch's own kernels."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .._attention import without_cudnn
from .._distributed import gather_sequences, group_rank, group_size, zigzag_positions
from .._megatron import check_plain_attention


class CausalAttention(nn.Module):
    """A `core_attention` for Megatron. It attends one sequence at a time, so no tensor is quadratic in the pack.

    Under context parallelism, keys and values are gathered, and each rank attends for its own two chunks.
    """

    def __init__(self, config: Any, *, softmax_scale: float | None = None, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        check_plain_attention(config)
        self.config, self._scale, self._cp_group = config, softmax_scale, pg_collection.cp

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        packed_seq_params: Any = None,
        **options: Any,
    ) -> Tensor:
        """[s, b, heads, d] to [s, b, heads * d]. Packed inputs have no b."""
        if attention_mask is not None or options.get("attention_bias") is not None:
            raise ValueError("rlcore's attention is causal, and takes no attention_mask or attention_bias")
        size, rank = group_size(self._cp_group), group_rank(self._cp_group)
        if query.ndim == 3:
            query, key, value = query[:, None], key[:, None], value[:, None]
            lengths, positions = _read_pack(packed_seq_params, size, query.device)
        else:
            lengths = [len(query) * size]
            positions = torch.as_tensor(zigzag_positions(lengths, size), device=query.device)
        key, value = gather_sequences([key, value], positions, self._cp_group, dim=0, sum_grads=True)

        pieces = []
        queries = query.split([length // size for length in lengths])
        with self._dropout_generator(), without_cudnn(query.device):
            for own, keys, values in zip(queries, key.split(lengths), value.split(lengths)):
                if size == 1:
                    pieces.append(self._attend(own, keys, values))
                    continue
                for half, chunk in zip(own.chunk(2), (rank, 2 * size - 1 - rank)):
                    end = (chunk + 1) * len(half)
                    pieces.append(self._attend(half, keys[:end], values[:end]))
        return torch.cat(pieces).flatten(2)

    def _dropout_generator(self) -> contextlib.AbstractContextManager[Any]:
        if not (self.training and self.config.attention_dropout):
            return contextlib.nullcontext()
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        return get_cuda_rng_tracker().fork()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last of the keys' positions."""
        rows, columns, repeats = len(query), len(key), query.shape[2] // key.shape[2]
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        if not query.is_cpu:  # in float32, only the quadratic kernel takes grouped queries
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        options: dict[str, Any] = {"scale": self._scale, "enable_gqa": query.is_cpu}
        options["dropout_p"] = self.config.attention_dropout if self.training else 0.0
        if rows == columns:
            output = scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        elif query.is_cpu:
            # With the queries reversed, the mask depends on row + column only, and so is a view of one vector.
            band = query.new_zeros(rows + columns - 1)
            band[columns:] = -math.inf
            mask = band.as_strided((rows, columns), (1, 1))
            output = scaled_dot_product_attention(query.flip(2), key, value, mask, **options).flip(2)
        else:
            from torch.nn.attention.bias import CausalBias, CausalVariant

            bias = CausalBias.__new__(CausalBias)  # its constructor would reserve rows x columns of host memory
            CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, rows, columns)
            output = scaled_dot_product_attention(query, key, value, bias, **options)
        return output.permute(2, 0, 1, 3)


def _read_pack(params: Any, cp_size: int, device: torch.device) -> tuple[list[int], Tensor]:
    """The padded lengths and the CP layout, kept on `params` so that only the first layer waits for the device."""
    edges = params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
    if getattr(params, "rlcore_pack", (None,))[0] is not edges:
        lengths = [length for length in edges.diff().tolist() if length]
        params.rlcore_pack = edges, lengths, torch.as_tensor(zigzag_positions(lengths, cp_size), device=device)
    return params.rlcore_pack[1:]
