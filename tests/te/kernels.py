"""Transformer Engine's compiled kernels, in plain torch. Each takes the arguments of the kernel with its name.

Like the real ones, they compute in float32 and round once. An option that they lack fails an assertion, so that a
test cannot pass by having it ignored.
"""

import enum

import torch
from torch.nn.functional import scaled_dot_product_attention


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


class NVTE_Fused_Attn_Backend(enum.IntEnum):
    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


def _torch_dtype(dtype):
    if isinstance(dtype, torch.dtype):
        return dtype
    return {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}[dtype.name]


def get_cudnn_version():
    return 91900


def get_cublasLt_version():
    return 130000


def get_num_cublas_streams():
    return 1


# Matrix products


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so its A times B is torch's `b @ a`."""
    assert a.dtype == b.dtype, "cuBLAS takes no mixed inputs"
    assert a.is_contiguous() and b.is_contiguous(), "cuBLAS would ignore the strides"
    left = b.flatten(0, -2).T if transpose_b else b
    right = a.flatten(0, -2).T if transpose_a else a.flatten(0, -2)
    return left.float() @ right.float()


def _store(result, out, accumulate):
    result = result.view(out.shape)
    return out.copy_(out + result if accumulate else result)


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_input, is_backward,
    workspace, workspace_size, accumulate, split_accumulator, *, comm_overlap, alpha, beta, **overlap_options,
):  # fmt: skip
    assert quantizer is None and not gelu and comm_overlap is None
    assert alpha == 1 and beta == accumulate
    result, bias_grad = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and is_backward:
        bias_grad = b.flatten(0, -2).float().sum(0).to(b.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        out = torch.empty_like(result, dtype=_torch_dtype(out_dtype or a.dtype))
    return _store(result, out, accumulate), bias_grad, None, None


def te_general_grouped_gemm(
    a, transpose_a, b, transpose_b, out, out_dtype, splits, biases, bias_dtype, single_output, gelu_inputs,
    is_backward, workspaces, workspace_size, accumulate, split_accumulator, sm_count,
):  # fmt: skip
    assert not any(x.numel() for x in gelu_inputs)
    outputs = out[0].split(list(splits)) if single_output else out
    for one_a, one_b, output, bias in zip(a, b, outputs, biases, strict=True):
        result = _product(one_a, transpose_a, one_b, transpose_b)
        if bias.numel() and is_backward:
            bias.copy_(one_b.float().sum(0))
        elif bias.numel():
            result = result + bias
        _store(result, output, accumulate)
    return biases


# RMSNorm


def rmsnorm_fwd(x, weight, eps, out, quantizer, out_dtype, sm_margin, zero_centered_gamma):
    assert out is None and quantizer is None
    weight = weight.float() + zero_centered_gamma
    inverse_rms = (x.float().square().mean(-1) + eps).rsqrt()
    output = x * inverse_rms[..., None] * weight
    return output.to(_torch_dtype(out_dtype)), None, inverse_rms


def rmsnorm_bwd(grad, x, inverse_rms, weight, sm_margin, zero_centered_gamma):
    grad, inverse_rms = grad.reshape(x.shape).float(), inverse_rms[..., None]
    normed, normed_grad = x * inverse_rms, grad * (weight.float() + zero_centered_gamma)
    x_grad = inverse_rms * (normed_grad - normed * (normed_grad * normed).mean(-1, keepdim=True))
    weight_grad = (grad * normed).flatten(0, -2).sum(0)
    return x_grad.to(x.dtype), weight_grad.to(weight.dtype)


# Rotary positions


def fused_rope_forward(x, angles, start_positions, layout, interleaved, cu_seqlens, cp_size, cp_rank):
    assert start_positions is None and not interleaved and cp_size == 1
    assert angles.dtype == torch.float32 and angles.shape[1:3] == (1, 1)
    x, unrotated = x.split([angles.shape[3], x.shape[-1] - angles.shape[3]], -1)
    if layout.name == "NVTE_THD":
        positions = torch.cat([torch.arange(length) for length in _lengths(cu_seqlens, len(x))])
        angles = angles[positions, 0]
    else:
        assert layout.name == "NVTE_SBHD"
        angles = angles[torch.arange(len(x))]
    first, second = x.chunk(2, -1)
    rotated = x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([rotated.to(x.dtype), unrotated], -1)


def fused_rope_backward(grad, angles, *options):
    return fused_rope_forward(grad, -angles, *options)


def _lengths(cu_seqlens, tokens):
    assert cu_seqlens.dtype == torch.int32
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == tokens, "the kernel would leave some rows unwritten"
    return cu_seqlens.diff().tolist()


# cuDNN's attention


def get_fused_attn_backend(params):
    """Says yes to any 16-bit attention. The real one asks cuDNN, which also looks at the shapes and the GPU."""
    assert _torch_dtype(params.qkv_dtype) != torch.float32
    return NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""


def _attend(query, key, value, scale):
    """All are [s, b, heads, d]."""
    heads_first = (x.permute(1, 2, 0, 3).float() for x in (query, key, value))
    output = scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
    return output.permute(2, 0, 1, 3).to(query.dtype).contiguous()


def _attention(query, key, value, scale, cu_seqlens, max_length):
    if query.ndim == 4:
        return _attend(query, key, value, scale)
    lengths = _lengths(cu_seqlens, len(query))
    assert max(lengths) <= max_length
    sequences = zip(*(x[:, None].split(lengths) for x in (query, key, value)))
    return torch.cat([_attend(*sequence, scale) for sequence in sequences])[:, 0]


def convert_thd_to_bshd(packed, cu_seqlens, batch_size, max_length):
    """For the unfused attention, which float32 models get."""
    padded = packed.new_zeros(batch_size, max_length, *packed.shape[1:])
    padded[torch.arange(max_length) < cu_seqlens.diff()[:, None]] = packed[: cu_seqlens[-1]]
    return padded


def convert_bshd_to_thd(padded, cu_seqlens, tokens):
    packed = padded.new_zeros(tokens, *padded.shape[2:])
    packed[: cu_seqlens[-1]] = padded[torch.arange(padded.shape[1]) < cu_seqlens.diff()[:, None]]
    return packed


def fused_attn_fwd(
    max_length_q, max_length_kv, is_training, scale, dropout, zero_fill, layout, output_layout, scale_layout,
    bias_type, mask_type, softmax_type, window, bottom_right, cu_seqlens_q, cu_seqlens_kv, query, key, value, *_,
):  # fmt: skip
    assert output_layout.name in ("NVTE_SBHD", "NVTE_THD")
    assert mask_type.name in ("NVTE_CAUSAL_MASK", "NVTE_PADDING_CAUSAL_MASK") and tuple(window) == (-1, 0)
    assert (bias_type.name, softmax_type.name, dropout) == ("NVTE_NO_BIAS", "NVTE_VANILLA_SOFTMAX", 0)
    assert torch.equal(cu_seqlens_q, cu_seqlens_kv)
    softmax_stats = rng_state = torch.empty(0)  # the backward pass below starts over instead
    return _attention(query, key, value, scale, cu_seqlens_q, max_length_q), softmax_stats, rng_state


def fused_attn_bwd(
    max_length_q, max_length_kv, scale, dropout, zero_fill, layout, output_layout, output_grad_layout, grad_layout,
    scale_layout, grad_scale_layout, bias_type, mask_type, softmax_type, window, bottom_right, deterministic,
    cu_seqlens_q, cu_seqlens_kv, query, key, value, output, output_grad, *_,
):  # fmt: skip
    inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    with torch.enable_grad():
        output = _attention(*inputs, scale, cu_seqlens_q, max_length_q)
    grads = torch.autograd.grad(output, inputs, output_grad)
    return *(grad.contiguous() for grad in grads), None, None


# The optimizer


def multi_tensor_l2norm(chunk_size, skip, tensor_lists, per_tensor):
    (tensors,) = tensor_lists
    norms = torch.stack([x.float().norm() for x in tensors])
    return norms.norm().reshape(1), norms


def multi_tensor_scale(chunk_size, skip, tensor_lists, factor):
    for source, target in zip(*tensor_lists, strict=True):
        target.data.copy_(source.float() * factor)


multi_tensor_scale_tensor = multi_tensor_scale


def _adam(grad, master, mean, mean_square, lr, beta1, beta2, eps, step, decoupled, debias, weight_decay):
    """Updates the moments, and returns the new master weights."""
    assert decoupled and debias
    assert master.dtype == torch.float32
    assert mean.dtype == mean_square.dtype and mean.dtype in (torch.float32, torch.bfloat16)
    new_mean = mean.float().lerp(grad.float(), 1 - beta1)
    new_mean_square = mean_square.float().lerp(grad.float().square(), 1 - beta2)
    mean.copy_(new_mean)
    mean_square.copy_(new_mean_square)
    direction = new_mean / (1 - beta1**step) / ((new_mean_square / (1 - beta2**step)).sqrt() + eps)
    return master - lr * (direction + weight_decay * master)


def multi_tensor_adam(chunk_size, skip, tensor_lists, *settings):
    """A fifth list has the masters of 16-bit weights."""
    for grad, weight, mean, mean_square, *own_master in zip(*tensor_lists, strict=True):
        (master,) = own_master or [weight]
        master.data.copy_(_adam(grad, master.data, mean, mean_square, *settings))
        weight.data.copy_(master)


def multi_tensor_adam_param_remainder(chunk_size, skip, tensor_lists, *settings):
    """A master's low half is its remainder. Its high half is the weight, plus one if the low half's top bit is set."""
    for grad, weight, mean, mean_square, remainder in zip(*tensor_lists, strict=True):
        assert (weight.dtype, remainder.dtype) == (torch.bfloat16, torch.int16)
        rounded = weight.view(torch.int16)
        halves = torch.stack([remainder, rounded - (remainder < 0).short()], -1)
        master = _adam(grad, halves.view(torch.float32)[..., 0], mean, mean_square, *settings)
        low, high = master[..., None].view(torch.int16).unbind(-1)
        remainder.copy_(low)
        rounded.copy_(high + (low < 0))
