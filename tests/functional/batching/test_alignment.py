"""The shapes that a GPU's attention kernels need, made on the CPU."""

import numpy as np
import pytest
import torch

from rlcore.batching import Alignment, MicrobatchLayout, Work, read_batch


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
