"""The fused head on a weight that FSDP2 has sharded."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from tests.ranks import run_ranks


def check_sharded_head():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, distribute_tensor

    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 11), torch.randn(2, 5, 8), torch.randint(11, (2, 5))
    weight, bias = (x.detach().double().requires_grad_() for x in head.parameters())
    wanted = (hidden.double() @ weight.T + bias).log_softmax(2).gather(2, targets[..., None])[..., 0]
    wanted.sum(1).mean().backward()  # FSDP averages over its ranks

    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    fully_shard(head, mesh=mesh)
    scores = rlcore.linear_logprobs(hidden[rank], head.weight, targets[rank], bias=head.bias)
    scores.logprobs.sum().backward()
    assert_close(scores.logprobs, wanted[rank].float())
    assert head.weight.grad.placements == head.weight.placements
    assert_close(head.weight.grad.full_tensor(), weight.grad.float())
    assert_close(head.bias.grad.full_tensor(), bias.grad.float())
    top = rlcore.linear_topk(hidden[rank], head.weight, 1)
    assert torch.equal(top.indices[:, 0], (hidden[rank].double() @ weight.T).argmax(1))

    with pytest.raises(TypeError, match="hidden is a DTensor"):
        rlcore.linear_logprobs(distribute_tensor(hidden[0], mesh, [Replicate()]), head.weight, targets[0])
    with pytest.raises(TypeError, match="weight is a DTensor"):
        rlcore.linear_logprobs(hidden[0], head.weight, targets[0], shard=rlcore.VocabShard(dist.group.WORLD))


def test_a_head_that_fsdp2_has_sharded():
    run_ranks(2, check_sharded_head)
