"""PPO with a policy and a critic that take turns on the device: torchrun --nproc-per-node 2 examples/ppo.py"""

from pathlib import Path

import torch
from common import end_tokens, limit_vocabulary, load_model, make_parser, make_trainable, say, start, train_step
from task import PROMPTS_HELP, Task

import rlcore

parser = make_parser(__doc__)
parser.add_argument("--prompts", type=Path, help=PROMPTS_HELP)
parser.add_argument("--steps", type=int, default=8, help="batches")
parser.add_argument("--epochs", type=int, default=2, help="policy updates per batch")
parser.add_argument("--rollouts", type=int, default=12, help="per step and replica")
parser.add_argument("--max-new-tokens", type=int, default=3, help="per rollout")
args = parser.parse_args()

policy, tokenizer, dp = start(args)
task = Task(args.prompts, tokenizer, held_out=1)
policy, policy_optimizer = make_trainable(policy, args.lr)
rlcore.offload_after_refit(policy, policy_optimizer)
critic = load_model(args, head="value")
critic, critic_optimizer = make_trainable(critic, args.lr)
rlcore.offload_after_refit(critic, critic_optimizer)

limit_vocabulary(policy, args, tokenizer)
limits = {"max_new_tokens": args.max_new_tokens, "stop_token_ids": end_tokens(args, tokenizer)}
engine = rlcore.MegatronGeneration(policy, seed=args.seed, **limits)
policy_loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss())
value_loss = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss())

for step in range(args.steps):
    # The policy generates. It draws from the weights that it will train, so the sampler's logprobs are the old ones.
    rlcore.prepare_for_lp_inference(policy)
    engine.wake(step)
    prompts = [task.draw(f"{args.seed} {dp.rank} {step} {index}") for index in range(args.rollouts)]
    rollouts = engine.generate(prompts)
    engine.sleep()
    rlcore.offload_after_refit(policy, policy_optimizer)
    rewards, batch = list(map(task.reward, rollouts)), rlcore.rollouts_to_batch(rollouts)
    batch["old_logprobs"] = batch.pop("sampler_logprobs")

    # The critic scores the rollouts, then learns from them.
    rlcore.prepare_for_training(critic, critic_optimizer)
    values = rlcore.megatron_forward_backward(critic, batch, rlcore.ValuesPostProcessor(), max_tokens=args.max_tokens)
    advantages, returns = rlcore.gae(torch.tensor(rewards), values["values"], batch["token_mask"])
    batch |= {"old_values": values["values"], "returns": returns}
    critic_metrics = train_step(critic, critic_optimizer, batch, value_loss, dp, max_tokens=args.max_tokens)
    rlcore.offload_after_refit(critic, critic_optimizer, grads="discard")

    # The policy learns.
    batch["advantages"] = rlcore.whiten(advantages, batch["token_mask"], group=dp.group)
    rlcore.prepare_for_training(policy, policy_optimizer)
    for _ in range(args.epochs):
        metrics = train_step(policy, policy_optimizer, batch, policy_loss, dp, max_tokens=args.max_tokens)
    rlcore.offload_before_refit(policy, policy_optimizer, grads="discard")
    reward, clipped = dp.mean(rewards), metrics["clip_fraction"]
    norms = f"gradient norm {metrics['grad_norm']:.2f}, the critic's {critic_metrics['grad_norm']:.2f}"
    losses = f"value loss {critic_metrics['loss']:.4f}, clipped {clipped:.2f}"
    say(f"step {step}: reward {reward:.2f}, {losses}, {norms}, {metrics['tokens_saved']:.0%} of tokens saved")
