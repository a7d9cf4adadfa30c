"""Logprobs, losses and rollouts for RL on Megatron Core. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "ops": "Sampling TokenScores TopK VocabShard default_backend linear_logprobs linear_topk token_logprobs token_topk",
    "parallel": """broadcast_loss_metrics_from_last_stage broadcast_object_across_pp broadcast_rollouts broadcast_tensor
        broadcast_tensors_from_last_stage scatter_rollouts""",
    "batching": "Microbatch balance_rows distinct_tokens pad_kept_ids",
    "losses": """ClippedPolicyLoss ClippedValueLoss DPOLoss DPPOLoss DistillationLoss Max Min NLLLoss ReinforceLoss
        SAPOLoss SamplerCorrection Scores Totals BradleyTerryLoss gae group_advantages whiten""",
    "train": """LogprobsPostProcessor LossPostProcessor ModelOutput PostProcessor TopkLogitsPostProcessor
        ValueLossPostProcessor ValuesPostProcessor count_totals megatron_forward_backward model_forward
        SequenceLossPostProcessor SequenceScorePostProcessor
        Checkpoint load_checkpoint make_optimizer optimizer_step save_checkpoint""",
    "rollout": """Generation MegatronGeneration ReplayBuffer Rollout RolloutCollector check_colocated memory_report
        offload_after_refit offload_before_refit prepare_for_lp_inference prepare_for_training rollouts_to_batch""",
    "models": """ValueHead export_weights init_distributed layer_spec load_pretrained run_megatron_on_cpu
        add_lora load_adapter save_adapter without_lora
        load_weights receive_weights send_weights weight_group
        save_pretrained wrap_ddp Family StoredTensor register_family""",
    "compat": "",
}
_PACKAGE_OF = {name: package for package, names in _EXPORTS.items() for name in names.split()}

if TYPE_CHECKING:
    from .batching import *  # noqa: F403
    from .losses import *  # noqa: F403
    from .models import *  # noqa: F403
    from .ops import *  # noqa: F403
    from .parallel import *  # noqa: F403
    from .rollout import *  # noqa: F403
    from .train import *  # noqa: F403
else:
    __all__ = sorted(_PACKAGE_OF)

    def __getattr__(name: str) -> Any:
        if name in _EXPORTS:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _PACKAGE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
