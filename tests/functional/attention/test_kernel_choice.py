"""Off the CPU, attention keeps cuDNN out unless the caller chose it. Meta tensors stand in for a GPU's."""

import types
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import rlcore
from rlcore._attention._sdpa import without_cudnn
from rlcore._megatron.step import CausalAttention
from tests.ranks import run_ranks


class CudnnWatch(TorchDispatchMode):
    def __init__(self, op="softmax"):
        super().__init__()
        self.op, self.allowed = op, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.op in func.__name__:
            self.allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return func(*args, **(kwargs or {}))


def test_attention_off_the_cpu_keeps_cudnn_out():
    config = types.SimpleNamespace(softmax_type="vanilla", window_size=None, attention_dropout=0.0)
    attention = CausalAttention(config, pg_collection=types.SimpleNamespace(cp=None))
    query, key = torch.empty(6, 1, 4, 8, device="meta"), torch.empty(6, 1, 2, 8, device="meta")
    with CudnnWatch() as watch:
        assert attention(query, key, key, None).shape == (6, 1, 32)
    assert watch.allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kernel", ["MATH", "CUDNN_ATTENTION"])
def test_a_callers_choice_of_attention_kernel_is_kept(kernel):
    with sdpa_kernel(getattr(SDPBackend, kernel)), without_cudnn(torch.device("meta")):
        assert not torch.backends.cuda.flash_sdp_enabled()
        assert torch.backends.cuda.cudnn_sdp_enabled() == (kernel == "CUDNN_ATTENTION")


def decode_as_if_off_the_cpu(folder):
    rlcore.init_distributed()
    engine = rlcore.MegatronGeneration(rlcore.load_pretrained(folder), max_new_tokens=3, stop_token_ids=[])
    off_the_cpu = mock.patch("rlcore._attention._decode.without_cudnn", lambda _: without_cudnn(torch.device("meta")))
    with off_the_cpu, CudnnWatch("scaled_dot_product") as watch:
        engine.generate([[5]])
    return watch.allowed


def test_decoding_off_the_cpu_keeps_cudnn_out(tiny):
    assert run_ranks(1, decode_as_if_off_the_cpu, tiny()) == [{False}]
