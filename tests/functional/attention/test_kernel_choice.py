"""Branches that only a GPU takes, entered on the CPU or on meta tensors. tests/te has those of Transformer Engine."""

import json
import shutil
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import rlcore
from rlcore import _storage
from rlcore._attention._sdpa import without_cudnn
from rlcore._megatron import CausalAttention
from rlcore.batching import Alignment, MicrobatchLayout, Work, read_batch
from tests.ranks import run_ranks


def layout(lengths, packed, alignment):
    rows = read_batch({"input_ids": torch.ones(len(lengths), 70, dtype=torch.int64), "input_lengths": lengths})
    options = {"packed": packed, "alignment": alignment, "cp_group": None, "device": torch.device("cpu")}
    return MicrobatchLayout(rows, Work.whole(rows), np.arange(len(lengths)), **options)


@pytest.mark.parametrize(("lengths", "width"), [([], 64), ([1], 64), ([3, 64], 64), ([65], 128)])
def test_padded_widths_are_rounded(lengths, width):
    assert layout(lengths, False, Alignment.of(1, 1, 64)).microbatch(()).input_ids.shape[1] == width


@pytest.mark.parametrize("lengths", [[], [1], [1, 0, 1]])
def test_no_pack_has_only_single_tokens(lengths):
    assert layout(lengths, True, Alignment()).microbatch(()).packed_seq_params.max_seqlen_q == 2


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


def test_pinned_pieces_waste_little():
    for total in (1, 4096, 600_000, 1_600_000, 3 << 20, (1 << 30) + 1, 35 * 10**9):
        sizes = _storage.piece_sizes(total)
        pinned = sum(1 << (size - 1).bit_length() for size in sizes)
        assert sum(sizes) == total and len(sizes) <= 7 and pinned <= max(1.02 * total, total + (1 << 19))


def test_a_storage_comes_back_from_several_pieces():
    values = torch.randn(1_900_001)
    copy, storage = values.clone(), values.untyped_storage()
    assert len(_storage.piece_sizes(values.nbytes)) > 2
    _storage.release(storage)
    assert _storage.is_offloaded(values)
    _storage.restore(storage)
    assert torch.equal(values, copy)


class Wrapped(torch.Tensor):
    """Like an FP8 tensor, it keeps its data elsewhere."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_a_tensor_without_storage_of_its_own_is_not_offloaded():
    tensor = torch.Tensor._make_wrapper_subclass(Wrapped, (4,), storage_size=0)
    assert tensor.untyped_storage().nbytes() == 0
    assert not _storage.is_offloaded(tensor) and not _storage.storages_of([tensor])


def test_registered_nccl_buffers_are_not_offloaded():
    model = torch.nn.Linear(2, 2)
    model.ddp_config = types.SimpleNamespace(nccl_ub=True)
    with pytest.raises(ValueError, match="nccl_ub"):
        rlcore.offload_after_refit(model)
    assert model.weight.untyped_storage().nbytes()


@pytest.mark.parametrize(("ending", "destroyed"), [("pass", True), ("1 / 0", False)])
def test_the_process_group_is_destroyed_only_at_a_clean_exit(ending, destroyed):
    code = f"""
import atexit, datetime, torch.distributed as dist
from rlcore.models._launch import _join
atexit.register(lambda: print(not dist.is_initialized()))
_join(0, 1, "gloo", datetime.timedelta(seconds=60))
{ending}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines()[-1] == str(destroyed), result.stderr


def loaded_dtypes(folders):
    rlcore.init_distributed()
    return [next(rlcore.load_pretrained(folder, dtype="auto")[0].parameters()).dtype for folder in folders]


def test_auto_takes_the_checkpoints_dtype(tiny, tmp_path):
    folders = []
    for stated in ({"dtype": "bfloat16"}, {"torch_dtype": "float16"}, {}):
        folder = shutil.copytree(tiny(), tmp_path / str(len(folders)))
        config = json.loads((folder / "config.json").read_text())
        del config["dtype"]
        (folder / "config.json").write_text(json.dumps(config | stated))
        folders.append(folder)
    assert run_ranks(1, loaded_dtypes, folders) == [[torch.bfloat16, torch.float16, torch.float32]]
