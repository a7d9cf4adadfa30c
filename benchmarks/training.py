"""The optimizer and its step, for the suites that run a whole loop."""

from typing import Any

import rlcore

LEARNING_RATE = 1e-6


def make_trainable(model: list[Any]) -> tuple[list[Any], Any]:
    """Megatron's DDP and its distributed Adam, as in the examples."""
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = rlcore.wrap_ddp(model, ddp_config)
    config = OptimizerConfig(
        lr=LEARNING_RATE,
        weight_decay=0.0,
        clip_grad=1.0,
        use_distributed_optimizer=True,
        bf16=model[0].config.bf16,
        params_dtype=model[0].config.params_dtype,
    )
    return model, get_megatron_optimizer(config, model)


def train_step(model: list[Any], optimizer: Any, batch: dict[str, Any], loss: Any, **options: Any) -> None:
    for chunk in model:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    rlcore.megatron_forward_backward(model, batch, loss, **options)
    optimizer.step()
