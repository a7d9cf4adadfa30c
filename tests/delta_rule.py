"""A gated delta net's convolution and rule, token by token in float64, and fla's call on top of them."""

import torch


def rule(query, key, value, decay, beta, state):
    """Of one sequence. Returns its outputs and its final state."""
    query, key = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    outputs = []
    for q, k, v, g, b in zip(query / query.shape[2] ** 0.5, key, value, decay, beta):
        state = state * g.exp()[:, None, None]
        error = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", b, k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs), state


def convolution_and_rule(inputs, decay, beta, filters, key_size, tail, state):
    """Of one sequence. Returns its outputs, and its final tail and state."""
    history = torch.cat([tail.view(-1, *inputs.shape[1:]), inputs])
    mixed = torch.nn.functional.silu((history.unfold(0, filters.shape[2], 1) * filters).sum(3))
    query, key, value = mixed.tensor_split([key_size, 2 * key_size], 2)
    output, state = rule(query, key, value.reshape(*decay.shape, -1), decay, beta, state)
    return output, history[len(inputs) :].flatten(1), state
