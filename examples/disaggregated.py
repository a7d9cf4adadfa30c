"""GRPO whose rollouts come from transformers in another process: torchrun --nproc-per-node 2 examples/disaggregated.py

The first rank starts sampler.py. Weights reach it through a weight group, and prompts and rollouts as lines of JSON.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import make_parser, say, start
from task import PROMPTS_HELP, Task

import rlcore

HOST = "127.0.0.1"


def parse_flags() -> argparse.Namespace:
    parser = make_parser(__doc__)
    flag = parser.add_argument
    flag("--prompts", type=Path, help=PROMPTS_HELP)
    flag("--steps", type=int, default=4, help="optimizer steps")
    flag("--groups", type=int, default=3, help="prompts per step and replica")
    flag("--samples", type=int, default=6, help="rollouts per prompt")
    flag("--max-new-tokens", type=int, default=3, help="per rollout")
    flag("--temperature", type=float, default=0.7, help="for sampling and training alike")
    flag("--sampler-device", default="cpu", help="or a GPU that no rank of the trainer has, such as cuda:2")
    args = parser.parse_args()
    if min(args.steps, args.groups, args.max_new_tokens) < 1 or args.samples < 2:
        parser.error("counts must be at least 1, and --samples at least 2")
    return args


@contextlib.contextmanager
def sampler_process(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    """Yields the weight group and a text connection, or two Nones on all ranks but the first."""
    if dist.get_rank() != 0:
        yield None, None
        return
    with socket.create_server((HOST, 0)) as server:
        port = server.getsockname()[1]  # a free one
    ours, theirs = socket.socketpair()
    settings = {name: getattr(args, name) for name in ("model", "seed", "samples", "max_new_tokens", "temperature")}
    settings |= {"host": HOST, "port": port, "device": args.sampler_device, "dtype": str(dtype).removeprefix("torch.")}
    command = [sys.executable, Path(__file__).with_name("sampler.py"), str(theirs.fileno()), json.dumps(settings)]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process, ours, ours.makefile("rw") as connection:
        theirs.close()
        try:
            with rlcore.weight_group(HOST, port, 0, 2, device=torch.device(args.sampler_device).type) as group:
                yield group, connection
        except BaseException:
            process.kill()
            raise


def read_rollouts(connection: Any) -> list[rlcore.Rollout]:
    if not (line := connection.readline()):
        raise RuntimeError("the sampler has stopped")
    reply = json.loads(line)
    return [
        rlcore.Rollout(index, prompt, tokens, torch.tensor(logprobs), [reply["version"]] * len(tokens), "length")
        for index, (prompt, tokens, logprobs) in enumerate(reply["rollouts"])
    ]


def main(args: argparse.Namespace) -> None:
    model, tokenizer, dp = start(args)
    try:
        task = Task(args.prompts, tokenizer, held_out=1)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    model = rlcore.wrap_ddp(model)
    optimizer = rlcore.make_optimizer(model, lr=args.lr, weight_decay=0.0)
    sampling = rlcore.Sampling(args.temperature)
    scorer = rlcore.LogprobsPostProcessor(sampling=sampling)
    loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True, importance_cap=2.0), sampling=sampling)

    with sampler_process(args, model[0].config.params_dtype) as (group, connection):
        for version in range(args.steps + 1):  # the last round only checks the last update
            if connection:  # a request makes the sampler wait for weights, and then generate
                prompts = [task.draw(f"{args.seed} {version} {index}") for index in range(args.groups * dp.size)]
                print(json.dumps(prompts), file=connection, flush=True)
            rlcore.send_weights(model, group, version=version, stack_experts=True)
            everyones = rlcore.broadcast_rollouts(read_rollouts(connection) if connection else None)
            count = args.groups * args.samples
            rollouts = everyones[dp.rank * count : (dp.rank + 1) * count]

            batch = rlcore.rollouts_to_batch(rollouts)
            logprobs = rlcore.megatron_forward_backward(model, batch, scorer, max_tokens=args.max_tokens)["logprobs"]
            gaps = (logprobs.cpu() - batch["sampler_logprobs"]).abs()[batch["token_mask"].bool()]
            rewards = list(map(task.reward, rollouts))
            line = f"version {rollouts[0].versions[0]}: reward {dp.mean(rewards):.2f}"
            line += f", mean logprob gap {dp.mean(gaps):.1e}"
            if version < args.steps:
                batch["advantages"] = rlcore.group_advantages(torch.tensor(rewards), args.samples)
                rlcore.megatron_forward_backward(model, batch, loss, max_tokens=args.max_tokens)
                line += f", gradient norm {rlcore.optimizer_step(model, optimizer)['grad_norm']:.3f}"
            say(line)


if __name__ == "__main__":
    main(parse_flags())
