"""Makes a model trainable."""

from __future__ import annotations

from typing import Any

from .._megatron import ModelView, chunks_of, parameters_by_expert, unwrap


def wrap_ddp(model: Any, ddp_config: Any = None) -> list[Any]:
    """Wraps each chunk in Megatron's DDP, ready for `get_megatron_optimizer`. By default, gradients are float32."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    chunks = chunks_of(model)
    if any(isinstance(chunk, DistributedDataParallel) for chunk in chunks):
        raise ValueError("the model is already wrapped in DDP")
    ModelView(chunks).check_resident(training=False)
    ddp_config = ddp_config or DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    wrapped = []
    for index, chunk in enumerate(chunks):
        with parameters_by_expert(chunk):
            wrapped.append(
                DistributedDataParallel(unwrap(chunk).config, ddp_config, chunk, disable_bucketing=index > 0)
            )
    return wrapped
