"""The optimizer and its step, for the suites that run a whole loop."""

from typing import Any

import rlcore

LEARNING_RATE = 1e-6


def make_trainable(model: list[Any]) -> tuple[list[Any], Any]:
    """Megatron's DDP and its distributed Adam, as in the examples."""
    from megatron.core.distributed import DistributedDataParallelConfig

    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = rlcore.wrap_ddp(model, ddp_config)
    return model, rlcore.make_optimizer(model, lr=LEARNING_RATE, weight_decay=0.0)


def train_step(model: list[Any], optimizer: Any, batch: dict[str, Any], loss: Any, **options: Any) -> None:
    rlcore.megatron_forward_backward(model, batch, loss, **options)
    rlcore.optimizer_step(model, optimizer)
