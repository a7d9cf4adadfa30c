"""What offloading does with a GPU's kinds of storage, entered on the CPU."""

import types

import pytest
import torch

import rlcore
from rlcore._memory import is_offloaded
from rlcore.offload import _storage


def test_pinned_pieces_waste_little():
    for total in (1, 4096, 600_000, 1_600_000, 3 << 20, (1 << 30) + 1, 35 * 10**9):
        sizes = _storage.piece_sizes(total)
        pinned = sum(1 << (size - 1).bit_length() for size in sizes)
        assert sum(sizes) == total and len(sizes) <= 7 and pinned <= max(1.02 * total, total + (1 << 19))


def test_a_storage_comes_back_from_several_pieces():
    values = torch.randn(1_900_001)
    copy, storage = values.clone(), values.untyped_storage()
    assert len(_storage.piece_sizes(values.nbytes)) > 2
    _storage.release_storage(storage)
    assert is_offloaded(values)
    _storage.restore_storage(storage)
    assert torch.equal(values, copy)


class Wrapped(torch.Tensor):
    """Like an FP8 tensor, it keeps its data elsewhere."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_a_tensor_without_storage_of_its_own_is_not_offloaded():
    tensor = torch.Tensor._make_wrapper_subclass(Wrapped, (4,), storage_size=0)
    assert tensor.untyped_storage().nbytes() == 0
    assert not is_offloaded(tensor) and not _storage.storages_of([tensor])


def test_registered_nccl_buffers_are_not_offloaded():
    model = torch.nn.Linear(2, 2)
    model.ddp_config = types.SimpleNamespace(nccl_ub=True)
    with pytest.raises(ValueError, match="nccl_ub"):
        rlcore.offload_after_refit(model)
    assert model.weight.untyped_storage().nbytes()
