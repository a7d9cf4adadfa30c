"""GRPO with generation and training on the same devices: torchrun --nproc-per-node 2 examples/grpo.py [--async]"""

import argparse
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from common import end_tokens, limit_vocabulary, make_parser, make_trainable, say, start, train_step
from report import keep_users_files, plot_rewards, write_metrics
from task import PROMPTS_HELP, Task
from tqdm import tqdm

import rlcore

# The flags that a resumed run must share with its checkpoint. The layout may change.
FIXED_FLAGS = "model dtype lr seed samples asynchronous temperature held_out lora"
LORA_RANK, KL_COEF = 16, 0.02  # with --lora


def parse_flags() -> argparse.Namespace:
    parser = make_parser(__doc__)
    flag = parser.add_argument
    flag("--prompts", type=Path, help=PROMPTS_HELP)
    flag("--output", type=Path, default=Path("runs/grpo"), help="a run resumes from the checkpoint in it")
    flag("--steps", type=int, default=8, help="optimizer steps")
    flag("--groups", type=int, default=3, help="prompts per step and replica")
    flag("--samples", type=int, default=6, help="rollouts per prompt")
    flag("--max-new-tokens", type=int, default=3, help="per rollout")
    flag("--temperature", type=float, default=0.7, help="for sampling and training alike")
    flag("--async", dest="asynchronous", action="store_true", help="generate ahead of training")
    flag("--max-age", type=int, default=1, help="with --async, the most versions that a token may lag")
    flag("--in-flight", action=argparse.BooleanOptionalAction, default=True, help="let rollouts span a step")
    flag("--kv-cache", choices=["recompute", "keep", "offload"], default="recompute", help="across a step")
    flag("--lora", action="store_true", help="train adapters, with a KL penalty to the base model; try --lr 2e-4")
    flag("--held-out", type=int, default=64, help="prompts for validation")
    flag("--validate-every", type=int, default=4, help="steps")
    flag("--save-every", type=int, default=4, help="steps; 0 saves no checkpoint")
    args = parser.parse_args()
    counts = args.steps, args.groups, args.held_out, args.validate_every
    if min(counts) < 1 or args.save_every < 0 or args.samples < 2:
        parser.error("counts must be at least 1, and --samples at least 2")
    return args


def main(args: argparse.Namespace) -> None:
    found = rlcore.load_checkpoint(args.output, None)  # a look at it, before there is a model
    earlier = {"lora": False} | found.states[0]["settings"] if found else {}
    if args.dtype == "auto":
        args.dtype = earlier.get("dtype", "auto")  # a run goes on in the dtype that it began in
    model, tokenizer, dp = start(args)
    try:
        task = Task(args.prompts, tokenizer, args.held_out)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    if args.lora:
        rlcore.add_lora(model, rank=LORA_RANK, alpha=2 * LORA_RANK)
    model, optimizer = make_trainable(model, args.lr)

    limit_vocabulary(model, args, tokenizer)
    sampling = rlcore.Sampling(args.temperature)
    limits = {"max_new_tokens": args.max_new_tokens, "stop_token_ids": end_tokens(args, tokenizer)}
    engine = rlcore.MegatronGeneration(model, sampling=sampling, seed=args.seed, kv_cache=args.kv_cache, **limits)
    greedy_engine = rlcore.MegatronGeneration(model, greedy=True, **limits)

    def draw_prompt(count: int) -> list[int]:
        return task.draw(f"{args.seed} {dp.rank} {first_prompt + count}")

    max_age = args.max_age if args.asynchronous else 0
    collector = rlcore.RolloutCollector(engine, draw_prompt, groups=args.groups, samples=args.samples, max_age=max_age)
    # One update per batch needs no old logprobs. Importance weights correct for tokens from older versions.
    policy_loss = rlcore.ClippedPolicyLoss(on_policy=True, importance_cap=2.0, kl_coef=KL_COEF if args.lora else 0.0)
    loss = rlcore.LossPostProcessor(policy_loss, sampling=sampling)

    settings = {name: getattr(args, name) for name in FIXED_FLAGS.split()}
    settings["dtype"] = str(model[0].config.params_dtype).removeprefix("torch.")  # never "auto"
    settings["prompts"] = zlib.crc32(repr(task.answers).encode())
    if changed := [f"{name}={earlier[name]}" for name, value in settings.items() if earlier.get(name, value) != value]:
        raise SystemExit(f"{args.output} was written with {', '.join(changed)}; use those again, or another --output")
    keep_users_files(args.output)
    first_step, first_prompt, history = 0, 0, []
    if saved := rlcore.load_checkpoint(args.output, model, optimizer):
        loop = (saved.state or saved.states[0])["loop"]
        first_step, first_prompt, history = saved.step, loop.get("first_prompt", 0), loop["history"]
        if saved.state:
            collector.load_state_dict(loop["collector"])
            engine.load_state_dict(loop["engine"])
        else:  # the number of replicas has changed: drop the rollouts under way, and draw prompts that none has drawn
            first_prompt += 1 << 32
        engine.wake(first_step)
        say(f"resumed from {args.output} after step {first_step}")

    def validate(step: int, title: str | None) -> None:
        rollouts = greedy_engine.generate(task.held_out[dp.rank :: dp.size])
        reward = dp.mean(list(map(task.reward, rollouts)))
        history.append({"step": step, "held_out_reward": reward})
        if title:
            lines = [f"{title}: held-out reward {reward:.2f}", *map(task.show, rollouts[:4])]
            say("\n".join(lines))

    def reference_logprobs(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        scorer = rlcore.LogprobsPostProcessor(sampling=sampling)
        with rlcore.without_lora(model):  # the base model is the reference, so there is no second model
            return rlcore.megatron_forward_backward(model, batch, scorer, max_tokens=args.max_tokens)["logprobs"]

    if first_step == 0:
        validate(0, "before")
    steps = range(first_step, args.steps)
    progress = tqdm(steps, initial=first_step, total=args.steps, disable=dist.get_rank() != 0)
    for step in progress:  # the weights are at version `step`
        if step and step % args.validate_every == 0:
            validate(step, None)  # between a wake and the next pause, so the engine stays awake
        began = time.perf_counter()
        rollouts = collector.take(step)
        collector.pause(args.in_flight)

        rewards = list(map(task.reward, rollouts))
        batch = rlcore.rollouts_to_batch(rollouts)
        batch["advantages"] = rlcore.group_advantages(torch.tensor(rewards), args.samples)
        totals = rlcore.count_totals(batch)
        rlcore.prepare_for_training(model, optimizer)
        if args.lora:
            batch["reference_logprobs"] = reference_logprobs(batch)
        else:  # without a KL penalty, only rows with an advantage have a gradient
            has_gradient = batch["advantages"] != 0
            batch = {name: field[has_gradient] for name, field in batch.items()}
        metrics = train_step(model, optimizer, batch, loss, dp, max_tokens=args.max_tokens, totals=totals)

        metrics["reward"] = dp.mean(rewards)
        ages = [step - version for rollout in rollouts for version in rollout.versions]
        metrics["age"] = dp.mean(ages)
        metrics["evicted_per_replica"] = dp.mean(collector.buffer.evicted)
        history.append({"step": step, **metrics, "seconds": time.perf_counter() - began})
        write_metrics(args.output, history)
        progress.set_postfix(
            reward=f"{metrics['reward']:.2f}",
            grad_norm=f"{metrics['grad_norm']:.2f}",
            tokens_saved=f"{metrics['tokens_saved']:.0%}",
        )

        last = step + 1 == args.steps
        if args.save_every and (last or (step + 1) % args.save_every == 0):  # while the optimizer is on the device
            loop = {
                "first_prompt": first_prompt,
                "history": history,
                "collector": collector.state_dict(),
                "engine": engine.state_dict(),
            }
            rlcore.save_checkpoint(args.output, step + 1, model, optimizer, state={"settings": settings, "loop": loop})
        rlcore.offload_before_refit(model, optimizer, grads="discard")
        if not last:
            engine.wake(step + 1)

    validate(max(first_step, args.steps), "after")
    write_metrics(args.output, history)
    plot_rewards(args.output, history)
    say(f"wrote metrics.jsonl and reward.png to {args.output}")
    if args.lora:
        rlcore.save_adapter(model, args.output / "adapter")
        say(f"wrote the adapter to {args.output / 'adapter'}")


if __name__ == "__main__":
    main(parse_flags())
