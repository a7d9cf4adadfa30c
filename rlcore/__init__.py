"""Logprobs, losses and rollouts for RL on Megatron Core.

Each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._forwarding import forwarding

__version__ = "0.3.0"

_EXPORTS = {
    # The core
    "ops": (
        "Sampling TokenScores TopK VocabShard default_backend linear_kl linear_logprobs "
        "linear_topk token_logprobs token_topk"
    ),
    "parallel": """broadcast_loss_metrics_from_last_stage broadcast_object_across_pp
        broadcast_rollouts broadcast_tensor broadcast_tensors_from_last_stage scatter_rollouts""",
    "losses": """ClippedPolicyLoss ClippedValueLoss DPOLoss DPPOLoss DistillationLoss Max Min
        NLLLoss ReinforceLoss SAPOLoss SamplerCorrection Scores Totals BradleyTerryLoss gae
        FullDistillationLoss group_advantages whiten""",
    "batching": "Microbatch balance_rows distinct_tokens pad_kept_ids",
    "train": """LogprobsPostProcessor LossPostProcessor ModelOutput PostProcessor
        TopkLogitsPostProcessor ValueLossPostProcessor ValuesPostProcessor count_totals
        megatron_forward_backward model_forward SequenceLossPostProcessor SequenceScorePostProcessor
        StepReport RefusedCallError make_optimizer optimizer_step HiddenStatesPostProcessor
        head_weight make_scheduler""",
    # Around it
    "models": """ValueHead export_weights init_distributed layer_spec load_pretrained load_weights
        add_lora load_adapter save_adapter without_lora DataParallel
        save_pretrained wrap_ddp Family StoredTensor register_family set_vocab_size""",
    "checkpoint": "Checkpoint load_checkpoint save_checkpoint",
    "offload": (
        "memory_report offload_after_refit offload_before_refit prepare_for_lp_inference "
        "prepare_for_training"
    ),
    "sync": "receive_weights send_weights weight_group",
    "rollout": (
        "Generation MegatronGeneration ReplayBuffer Rollout RolloutCollector check_colocated "
        "rollouts_to_batch"
    ),
    "compat": "",
    # A framework with models of its own needs this one beside the core.
    "_megatron": "run_megatron_on_cpu",
}
_PACKAGE_OF = {name: package for package, names in _EXPORTS.items() for name in names.split()}

if TYPE_CHECKING:
    from .batching import *  # noqa: F403
    from .checkpoint import *  # noqa: F403
    from .losses import *  # noqa: F403
    from .models import *  # noqa: F403
    from .offload import *  # noqa: F403
    from .ops import *  # noqa: F403
    from .parallel import *  # noqa: F403
    from .rollout import *  # noqa: F403
    from .sync import *  # noqa: F403
    from .train import *  # noqa: F403
else:
    __all__ = sorted(_PACKAGE_OF)

    def __getattr__(name: str) -> Any:
        if name in _EXPORTS:
            return importlib.import_module(f"{__name__}.{name}")
        return forwarding(__name__, _PACKAGE_OF)(name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
