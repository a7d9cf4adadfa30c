"""The Triton kernels with which Transformer Engine sorts tokens by expert, in plain torch.

Only these kernels read a `row_id_map`, so its layout here is a simpler one: the routing map itself.
"""

import torch


def make_row_id_map(routing_map, num_tokens, num_experts):
    assert routing_map.shape == (num_tokens, num_experts)
    return routing_map.to(torch.int32, copy=True)


def _routes(row_id_map):
    """The token and the expert of each permuted row."""
    experts, tokens = row_id_map.T.nonzero(as_tuple=True)
    return tokens, experts


def permute_with_mask_map(x, row_id_map, probs, scale, pad_offsets, num_tokens, num_experts, num_rows, *sizes):
    assert scale is None and pad_offsets is None
    tokens, experts = _routes(row_id_map)
    assert len(tokens) == num_rows, "the kernel would write out of bounds, or leave some rows unwritten"
    return x[tokens], None, None if probs is None else probs[tokens, experts]


def unpermute_with_mask_map(x, row_id_map, merging_probs, probs, pad_offsets, num_tokens, num_experts, hidden_size):
    assert merging_probs is None and pad_offsets is None
    tokens, experts = _routes(row_id_map)
    output = torch.zeros(num_tokens, hidden_size).index_add_(0, tokens, x.float())
    if probs is not None:
        probs = probs.new_zeros(num_tokens, num_experts).index_put_((tokens, experts), probs)
    return output.to(x.dtype), probs


def make_chunk_sort_map(split_sizes, sorted_indices, num_tokens, num_splits):
    """The row that each row goes to."""
    chunks = torch.arange(num_tokens).split(split_sizes.tolist())
    return torch.cat([chunks[index] for index in sorted_indices.tolist()]).argsort().int()


def sort_chunks_by_map(x, row_id_map, probs, num_tokens, hidden_size, is_forward):
    sources = row_id_map.argsort() if is_forward else row_id_map
    return x[sources], None if probs is None else probs[sources]
