"""Compiles the launches that the Triton back end makes, without a GPU. Prints a JSON line for each."""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import rlcore
from rlcore._attention._decode_kernel import decode_pages
from rlcore._recurrence._step_kernel import delta_step
from rlcore.ops import _gemm, sample_tokens
from rlcore.ops._kernels import _triton
from rlcore.ops._kernels._types import SparseMatrix

target = GPUTarget("cuda", int(sys.argv[1]), 32)
backend, seen = make_backend(target), set()


def compile_instead_of_running(kernel, *args, grid, warmup, **kwargs):
    """Specialises the arguments as Triton's own launcher does."""
    if kernel.__name__ == "_draw_kernel":  # its result is used as an index
        args[-1].zero_()
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*args, **kwargs)
    if (key := (kernel.__name__, str(specialization))) in seen:
        return
    seen.add(key)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=target, options=vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    report = {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    wide_loads = bool(re.search(r"ld\.global\S*\.v[248]\.", compiled.asm["ptx"]))
    report |= {"kernel": kernel.__name__, "tokens": tokens, "wide_loads": wide_loads}
    print(json.dumps(report))


JITFunction.run = compile_instead_of_running
_triton.DEVICE_TYPES = ("cpu",)
_gemm._cpu_multiplies = lambda dtype: True  # so that a head's tiles keep their 16 bits, as on a GPU
everything = {"softcap": 30.0, "entropy": True}
cases = [
    (torch.bfloat16, 1, {}),
    (torch.bfloat16, 1, {"sampling": rlcore.Sampling(top_k=50)}),
    (torch.bfloat16, 20, {"sampling": rlcore.Sampling(0.7, 300, 0.9), **everything}),
    (torch.float32, 512, {"sampling": rlcore.Sampling(0.7, 256, 0.9), **everything}),
    (torch.float16, 1, {"entropy": True}),
]
for tokens, (dtype, per_token, options) in itertools.product((32, 1, 7), cases):
    logits = torch.zeros(tokens, 8192, dtype=dtype, requires_grad=True)
    targets = torch.zeros(tokens, per_token, dtype=torch.int64)
    mask = targets[:, 0] == 0 if options else None
    scores = rlcore.token_logprobs(logits, targets, mask=mask, backend="triton", **options)
    loss = scores.logprobs.sum()
    if scores.entropy is not None:
        loss = loss + scores.untruncated_logprobs.sum() + scores.entropy.sum()
    loss.backward()

    uniforms = torch.zeros(tokens, dtype=torch.float64)
    sample_tokens(
        logits.detach(),
        uniforms,
        rlcore.VocabShard(),
        options.get("sampling"),
        "triton",
        softcap=options.get("softcap"),
    )

    hidden, weight = (torch.zeros(n, 2048, dtype=dtype) for n in (tokens, 64))
    _triton.sampled_product(hidden, weight, targets)
    entries = SparseMatrix(torch.arange(tokens), torch.arange(tokens), torch.ones(tokens))
    _triton.add_sparse_product(hidden.float(), entries, weight)
    _triton.add_sparse_product(weight, entries, hidden)

    teacher = {"teacher_hidden": hidden, "teacher_weight": weight, "backend": "triton"}
    softcaps = dict.fromkeys(("softcap", "teacher_softcap"), options.get("softcap"))
    head = hidden.clone().requires_grad_(), weight
    for direction in ("reverse", "forward"):
        rlcore.linear_kl(*head, direction=direction, **teacher, **softcaps).sum().backward()
        scores = rlcore.linear_logprobs(*head, targets[:, 0], kl_direction=direction, **teacher, **softcaps)
        (scores.logprobs + scores.teacher_kl).sum().backward()

    # Heads, key heads, the sizes of a key and a value, and sinks. The last two are gpt-oss and DeepSeek-V3.
    shapes = [(32, 8, 128, 128, 0), (9, 3, 64, 64, 0), (8, 1, 256, 256, 0), (64, 8, 64, 64, 1), (16, 16, 192, 128, 0)]
    for heads, key_heads, size, value_size, has_sinks in shapes:
        query = torch.zeros(tokens, heads, size, dtype=dtype)
        cache = torch.zeros(16, key_heads, size + value_size, dtype=dtype)
        table, sinks = torch.zeros(tokens, tokens, dtype=torch.int64), query.new_zeros(heads) if has_sinks else None
        decode_pages(table, targets[:, 0].clone(), None, query, cache, 0.1, sinks)

    gates, states = torch.zeros(tokens, 32), torch.zeros(1, 32, 128, 128)  # Qwen3.5's
    delta_step(torch.zeros(tokens, 16, 512), gates, gates, states, targets[:, 0].clone(), dtype)
