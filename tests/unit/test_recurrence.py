"""The convolution and the delta rule over strands, against a loop over each sequence's tokens in float64."""

import importlib
import os
import random
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rlcore._recurrence import RecurrentStates, Strands, _fla, recur
from tests import delta_rule
from tests.ranks import run_ranks
from tests.watch import Watch


def random_case(seed, key_size=5, value_size=3, device="cpu"):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    given, count, longest = draw.choice([0, 0, 2]), draw.randint(1, 7), draw.choice([3, 20, 150])
    lengths = [draw.randint(1, longest) for _ in range(count)]
    starts = [draw.randrange(given + 1 + index) for index in range(count)]
    kept = draw.sample(range(count), draw.randint(0, count))
    key_heads, per_key, width = 2, draw.choice([1, 2]), draw.choice([1, 2, 4, 4])
    tokens, heads, channels = sum(lengths), key_heads * per_key, 2 * key_size + per_key * value_size
    tensors = [
        torch.randn(tokens, key_heads, channels),
        -torch.rand(tokens, heads) * draw.choice([0.02, 3.0]),
        torch.rand(tokens, heads),
        torch.randn(key_heads, channels, width) / 2,
        torch.randn(given, width - 1, key_heads * channels),
        torch.randn(given, heads, key_size, value_size),
    ]
    strands = Strands(lengths, starts, given=given, kept=kept, device=torch.device(device))
    return strands, key_size, [x.to(device) for x in tensors]


def ours(strands, key_size, *tensors):
    given = RecurrentStates(*tensors[4:]) if strands.given else None
    output, kept = recur(*tensors[:4], key_size=key_size, strands=strands, given=given)
    return [output, *(kept or ())]


def token_by_token(strands, key_size, inputs, decay, beta, filters, tails, matrices):
    states, outputs = [(tails.sum(0) * 0, matrices.sum(0) * 0), *zip(tails, matrices)], []
    for start, *own in zip(strands.starts, *(x.split(strands.lengths.tolist()) for x in (inputs, decay, beta))):
        output, *state = delta_rule.convolution_and_rule(*own, filters, key_size, *states[start])
        outputs.append(output)
        states.append(state)
    kept = [states[strands.given + 1 + index] for index in strands.kept]
    return [torch.cat(outputs), *map(torch.stack, zip(*kept))]


def results_and_gradients(function, strands, key_size, tensors):
    tensors = [x.clone().requires_grad_() for x in tensors]
    results = function(strands, key_size, *tensors)
    loss = sum((x * torch.arange(x.numel(), device=x.device).cos().view(x.shape)).sum() for x in results)
    gradients = torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)
    return [x.double() for x in (*results, *gradients)]


def check(seed, **sizes):
    strands, key_size, tensors = random_case(seed, **sizes)
    wanted = results_and_gradients(token_by_token, strands, key_size, [x.double() for x in tensors])
    torch.testing.assert_close(results_and_gradients(ours, strands, key_size, tensors), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_strands_give_each_sequences_outputs_states_and_gradients(seed):
    check(seed)


def test_the_steps_grow_with_the_chunks_of_the_longest_sequence_only():
    def products(lengths):
        tokens = sum(lengths)
        strands = Strands(lengths, [0] * len(lengths), given=0, kept=[], device=torch.device("cpu"))
        tensors = torch.randn(tokens, 1, 6), -torch.rand(tokens, 1), torch.rand(tokens, 1), torch.randn(1, 6, 4)
        with Watch() as watch:
            ours(strands, 2, *tensors)
        return sum(name.startswith("bmm") for name in watch.ops)

    assert 0 < products([256]) == products([256] * 9) == products([200]) < products([257])


def like_fla(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, **layout):
    """What fla-core 0.6.2's `chunk_gated_delta_rule` asks of a call, and computes."""
    assert layout.keys() == {"cu_seqlens", "cu_seqlens_cpu", "chunk_indices"} and use_qk_l2norm_in_kernel
    assert len(q) == 1 and g.shape == beta.shape == v.shape[:3] and layout["cu_seqlens"].equal(layout["cu_seqlens_cpu"])
    lengths = layout["cu_seqlens"].diff().tolist()
    chunks = [[index, start // 64] for index, length in enumerate(lengths) for start in range(0, length, 64)]
    assert layout["chunk_indices"].tolist() == chunks
    if initial_state is None:
        initial_state = q.new_zeros(len(lengths), v.shape[2], k.shape[3], v.shape[3])
    sequences = zip(*(x[0].split(lengths) for x in (q, k, v, g, beta)), initial_state, strict=True)
    outputs, states = zip(*(delta_rule.rule(*sequence) for sequence in sequences))
    return torch.cat(outputs)[None], torch.stack(states) if output_final_state else None


@pytest.mark.parametrize("seed", range(6))
def test_fla_gets_one_call_for_each_level(seed, monkeypatch):
    kernel = mock.Mock(wraps=like_fla)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
    monkeypatch.setattr(_fla, "can_use_fla", lambda _: True)
    check(seed)
    assert kernel.call_count == len(random_case(seed)[0].levels)


@pytest.mark.parametrize(("version", "is_used"), [("0.4.2", False), ("0.6.2", True), ("0.10.0.dev0", True)])
def test_an_old_fla_is_not_used(version, is_used, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__=version, __spec__=mock.Mock()))
    monkeypatch.setattr(_fla, "_why_unusable", _fla._why_unusable.__wrapped__)
    with mock.patch.object(_fla, "warn_once") as warn:
        assert _fla.can_use_fla(SimpleNamespace(is_cuda=True, dtype=torch.bfloat16)) == is_used
    assert ("older than 0.6.2" in str(warn.call_args)) != is_used


class LoopIndex(int):
    """The interpreter's loops give plain integers, which fla casts as if they were tensors."""

    def to(self, _dtype):
        return int(self)


def check_real_fla(folder):
    from triton.runtime.autotuner import Autotuner

    make_tuner = Autotuner.__init__

    def with_one_config(tuner, *args, **options):
        make_tuner(tuner, *args, **options)
        del tuner.configs[1:]

    sys.path.insert(0, folder)
    with mock.patch.object(Autotuner, "__init__", with_one_config):
        importlib.import_module("fla.ops.gated_delta_rule")
    sys.modules["fla.ops.common.chunk_delta_h"].range = lambda *bounds: map(LoopIndex, range(*bounds))
    _fla.can_use_fla = lambda _: True
    for seed in (0, 5):  # three levels; several chunks, from given states
        check(seed, key_size=16, value_size=16)


@pytest.mark.slow
@pytest.mark.skipif("RLCORE_TEST_FLA" not in os.environ or torch.cuda.is_available(), reason="for `make test-slow`")
def test_flas_own_kernels_in_the_interpreter():
    run_ranks(1, check_real_fla, os.environ["RLCORE_TEST_FLA"])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_fla_on_a_gpu_is_as_accurate_as_16_bits_allow(seed):
    pytest.importorskip("fla")
    strands, key_size, tensors = random_case(seed, key_size=128, value_size=128, device="cuda")
    rounded = [x.bfloat16() if index in (0, 3, 4) else x for index, x in enumerate(tensors)]
    wanted = results_and_gradients(token_by_token, strands, key_size, [x.double() for x in rounded])
    for actual, exact in zip(results_and_gradients(ours, strands, key_size, rounded), wanted, strict=True):
        assert (actual - exact).norm() <= 0.03 * exact.norm()
