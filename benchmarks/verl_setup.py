"""What verl needs to run without a GPU or Megatron-Bridge, and batches as its trainers hand them to an engine.

The tests of the plug-in use it too. Nothing here touches an engine's passes, its optimizer or its checkpoints.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import rlcore


class _NoDevice:
    """In place of `torch.cuda`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {"mem_get_info": (0, 0), "current_device": "cpu", "get_device_name": "CPU", "device_count": 1}
        return lambda *_, **__: answers.get(name, 0)


@functools.cache
def use_cpu_platform() -> None:
    """Before verl's engines are imported, since they note the device."""
    from verl.plugin.platform.platform_base import PlatformBase
    from verl.plugin.platform.platform_manager import set_platform

    answers = {
        "is_available": True,
        "current_device": "cpu",
        "communication_backend_name": "gloo",
        "visible_devices_envvar": "CUDA_VISIBLE_DEVICES",
        "get_device_capability": (None, None),
        "ray_noset_envvars": [],
        "nvtx_range": contextlib.nullcontext(),
    }
    members: dict[str, Any] = {
        name: lambda *_, answer=answers.get(name), **__: answer  # noqa: B008
        for name in PlatformBase.__abstractmethods__
    }
    members |= {"device_name": "cpu", "vendor_name": "cpu", "device_module": _NoDevice()}
    set_platform(type("CpuPlatform", (PlatformBase,), members)())


def models_from_rlcore(adapt: Any = None) -> contextlib.AbstractContextManager[Any]:
    """Within it, verl's engines get their model from `load_pretrained`, after `adapt(model)`.

    Megatron-Bridge, with which verl builds them, needs Transformer Engine.
    """
    from megatron.core.distributed import DistributedDataParallelConfig
    from verl.workers.engine.megatron import MegatronEngine

    def configure(engine: Any) -> None:
        engine.is_value_model = engine.model_config.model_type == "value_model"
        engine.share_embeddings_and_output_weights = engine.model_config.share_embeddings_and_output_weights
        engine.param_dtype = engine.dtype = getattr(torch, engine.engine_config.dtype)
        engine.bridge = engine.provider = engine.peft_cls = engine.tf_config = None

    def build(engine: Any) -> list[Any]:
        settings = engine.engine_config
        overrides = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
        interleaved = (settings.virtual_pipeline_model_parallel_size or 1) > 1
        overrides |= {"batch_p2p_comm": False, "overlap_p2p_comm": interleaved}
        overrides |= {"sequence_parallel": settings.sequence_parallel, **settings.override_transformer_config}
        if engine.enable_routing_replay:
            overrides["moe_enable_routing_replay"] = True
        head = "value" if engine.is_value_model else "lm"
        model = rlcore.load_pretrained(engine.model_config.local_path, dtype=engine.dtype, head=head, **overrides)
        engine.tf_config = model[0].config
        if adapt is not None:
            adapt(model)
        if settings.forward_only:
            return model
        ddp = {"use_distributed_optimizer": settings.use_distributed_optimizer, **settings.override_ddp_config}
        return rlcore.wrap_ddp(model, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **ddp))

    return mock.patch.multiple(MegatronEngine, _build_tf_config=configure, _build_megatron_module=build)


def any_dtype() -> contextlib.AbstractContextManager[Any]:
    """verl admits only 16 bits, which would hide small errors, and which are slow on most CPUs."""
    from verl.workers.config import McoreEngineConfig

    check = McoreEngineConfig.__post_init__

    def check_the_rest(config: Any) -> None:
        dtype = config.dtype
        vars(config)["dtype"] = "bfloat16"
        check(config)
        vars(config)["dtype"] = dtype

    return mock.patch.object(McoreEngineConfig, "__post_init__", check_the_rest)


def training_worker(
    folder: str, *, model_type: str = "language_model", model: dict[str, Any] | None = None, **settings: Any
) -> Any:
    """verl's `TrainingWorker`, which takes its engine from the registry. Its `reset()` builds the model."""
    if dist.get_backend() == "gloo":
        rlcore.run_megatron_on_cpu()
        use_cpu_platform()
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig, TrainingWorkerConfig
    from verl.workers.engine_workers import TrainingWorker

    model_config = HFModelConfig(path=folder, load_tokenizer=False, **{"use_remove_padding": True} | (model or {}))
    vars(model_config)["tokenizer"] = SimpleNamespace(pad_token_id=0)  # all that an engine asks of it
    defaults = {"dtype": "float32", "use_distributed_optimizer": False, "use_dynamic_bsz": True}
    with any_dtype():
        engine_config = McoreEngineConfig(**defaults | settings)
    config = TrainingWorkerConfig(
        model_type=model_type,
        model_config=model_config,
        engine_config=engine_config,
        optimizer_config=McoreOptimizerConfig(lr=1e-3, total_training_steps=10),
        checkpoint_config=CheckpointConfig(save_contents=[], load_contents=[]),
    )
    rank = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    with mock.patch.dict(os.environ, rank, MASTER_ADDR="127.0.0.1", MASTER_PORT="0"):
        return TrainingWorker(config)


def verls_own(engine: Any) -> contextlib.AbstractContextManager[Any]:
    """Within it, the plug-in's engine has verl's own method, and so is verl's engine."""
    from verl.workers.engine.megatron import MegatronEngine

    method = functools.partial(MegatronEngine.forward_backward_batch, engine)
    return mock.patch.object(engine, "forward_backward_batch", method)


def jagged(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def rollout_batch(
    prompts: Sequence[Tensor], fields: dict[str, Sequence[Tensor]], *, padded: bool = False, **options: Any
) -> Any:
    """`fields` are per response token, and hold "responses" and "response_mask".

    verl's default trainer leaves them jagged. Its older one pads them, and prompts on the left.
    """
    from verl.utils import tensordict_utils as tu
    from verl.workers.utils.padding import left_right_2_no_padding

    if padded:
        tensors = {name: pad_sequence(list(rows), batch_first=True) for name, rows in fields.items()}
        tensors["prompts"] = pad_sequence(list(prompts), batch_first=True, padding_side="left")
        parts = [
            pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
            for rows, side in ((prompts, "left"), (fields["responses"], "right"))
        ]
        tensors["attention_mask"] = torch.cat(parts, 1)
        tensors["position_ids"] = tensors["attention_mask"].cumsum(1) - 1
        tensors["input_ids"] = torch.cat([tensors["prompts"], tensors["responses"]], 1)
        data = left_right_2_no_padding(tu.get_tensordict(tensors))
    else:
        ids = [torch.cat(pair) for pair in zip(prompts, fields["responses"])]
        rows = {"prompts": prompts, "input_ids": ids, "loss_mask": fields["response_mask"], **fields}
        rows["position_ids"] = [torch.arange(len(row)) for row in ids]
        data = tu.get_tensordict({name: jagged(value) for name, value in rows.items()})
    return tu.assign_non_tensor(data, **{"temperature": 1.0, "global_batch_size": len(prompts)} | options)


def policy_loss(**settings: Any) -> Any:
    from verl.workers.config import ActorConfig
    from verl.workers.utils.losses import ppo_loss

    config = ActorConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **settings)
    return functools.partial(ppo_loss, config=config)
