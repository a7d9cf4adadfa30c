"""Settings of Megatron, and arguments of `tiny.ddp_config`, that several tests combine."""

SP = {"sequence_parallel": True}
PER_TOKEN = {"calculate_per_token_loss": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}
OVERLAP = {"distributed": True, "overlap": True}
