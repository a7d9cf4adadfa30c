"""Multi-turn GRPO with a tool: torchrun --nproc-per-node 2 examples/tool_use.py

The model is asked where a thing is. Things lie elsewhere in each problem, so it has to call `find` to know.
"""

import argparse
import random
import re
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from common import end_tokens, limit_vocabulary, load_model, make_parser, make_trainable, say, start, train_step

import rlcore

THINGS = ["cat", "dog", "pen", "cup", "hat", "map", "key", "egg", "book", "coin", "ring", "shoe"]
PLACES = ["garden", "kitchen", "garage", "office", "cellar", "hall", "car", "barn", "school", "park"]
SYSTEM_PROMPT = """To learn where a thing is, call find(thing). Then answer with the place.

user: Where is the ball?
assistant: find(ball)
tool: attic
assistant: attic"""


@dataclass
class Episode:
    thing: str
    places: dict[str, str]  # where each thing is; only the tool sees it
    turns: list[rlcore.Rollout] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # what the model and the tool wrote, in turn

    @property
    def messages(self) -> list[dict[str, str]]:
        question = f"Where is the {self.thing}?"
        return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]


def draw_group(rng: random.Random, samples: int) -> list[Episode]:
    thing, places = rng.choice(THINGS), {thing: rng.choice(PLACES) for thing in THINGS}
    return [Episode(thing, places) for _ in range(samples)]


def call_tool(text: str, places: dict[str, str]) -> str | None:
    """The tool's reply, or None if `text` is not a call."""
    call = re.fullmatch(r"find\s*\(\s*(\w+)\s*\)", text)
    return None if call is None else places.get(call[1], "unknown")


def reward(episode: Episode) -> float:
    """0.25 for a well-formed call, and 1 if the right answer follows."""
    if len(episode.turns) == 1:
        return 0.0
    return 1.0 if episode.texts[-1] == episode.places[episode.thing] else 0.25


def encode_chat(tokenizer: Any, messages: list[dict[str, str]], after: str | None = None) -> list[int]:
    """The template's ids up to the start of the model's next turn; with `after`, only those that follow that text."""
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text if after is None else text.split(after)[1], add_special_tokens=False)


def next_prompt(tokenizer: Any, episode: Episode, reply: str) -> list[int]:
    """Appends to the ids that were sampled. Tokenizing their text again could give other ids."""
    last, marker = episode.turns[-1], "<the model's turn>"
    messages = [*episode.messages, {"role": "assistant", "content": marker}, {"role": "tool", "content": reply}]
    between = encode_chat(tokenizer, messages, after=marker)
    if between[0] == last.token_ids[-1]:  # the model has ended its turn itself
        between = between[1:]
    return last.prompt_ids + last.token_ids + between


def play(engine: rlcore.MegatronGeneration, tokenizer: Any, groups: list[list[Episode]], max_turns: int) -> None:
    """Each episode goes on as soon as its turn ends, whatever the others do."""
    playing: dict[int, Episode] = {}  # by request id
    for group in groups:
        request_ids = engine.submit([encode_chat(tokenizer, group[0].messages)], n=len(group))
        playing.update(zip(request_ids, group))
    while engine.busy():  # under expert parallelism, a replica that is done keeps stepping for the others
        for rollout in engine.step():
            episode = playing.pop(rollout.request_id)
            text = tokenizer.decode(rollout.token_ids, skip_special_tokens=True).strip()
            episode.turns.append(rollout)
            episode.texts.append(text)
            reply = call_tool(text, episode.places)
            if reply is not None and len(episode.turns) < max_turns:
                episode.texts.append(reply)
                (request_id,) = engine.submit([next_prompt(tokenizer, episode, reply)])
                playing[request_id] = episode


def parse_flags() -> argparse.Namespace:
    parser = make_parser(__doc__)
    flag = parser.add_argument
    flag("--steps", type=int, default=5, help="optimizer steps")
    flag("--groups", type=int, default=2, help="problems per step and replica")
    flag("--samples", type=int, default=6, help="episodes per problem")
    flag("--max-turns", type=int, default=2, help="of the model, per episode")
    flag("--max-new-tokens", type=int, default=6, help="per turn")
    flag("--temperature", type=float, default=0.8, help="for sampling and training alike")
    flag("--kl-coef", type=float, default=0.02, help="weight of the KL divergence from the starting model")
    args = parser.parse_args()
    if min(args.steps, args.groups) < 1 or min(args.samples, args.max_turns) < 2:
        parser.error("counts must be at least 1, and --samples and --max-turns at least 2")
    return args


def main(args: argparse.Namespace) -> None:
    model, tokenizer, dp = start(args)
    if tokenizer.chat_template is None:
        raise SystemExit(f"{args.model} has no chat template; choose a chat model")
    model, optimizer = make_trainable(model, args.lr)
    reference = load_model(args)

    limit_vocabulary(model, args, tokenizer)
    limit_vocabulary(reference, args, tokenizer)
    sampling = rlcore.Sampling(args.temperature)
    engine = rlcore.MegatronGeneration(
        model,
        sampling=sampling,
        max_new_tokens=args.max_new_tokens,
        stop_token_ids=end_tokens(args, tokenizer),
        seed=args.seed,
        reuse_prefixes=True,  # the system prompt and earlier turns are computed once
    )
    scorer = rlcore.LogprobsPostProcessor(sampling=sampling)
    # Without the clamp, one token that the policy has all but unlearned can outweigh the rest of the batch.
    policy_loss = rlcore.ClippedPolicyLoss(on_policy=True, kl_coef=args.kl_coef, kl_clamp=10.0)
    loss = rlcore.LossPostProcessor(policy_loss, sampling=sampling)
    rng = random.Random(f"{args.seed} {dp.rank}")

    for step in range(args.steps):
        # 1. Play.
        began = time.perf_counter()
        groups = [draw_group(rng, args.samples) for _ in range(args.groups)]
        engine.wake(step)
        play(engine, tokenizer, groups, args.max_turns)
        engine.sleep()

        # 2. Make one row of each episode, in which only the model's own tokens are scored.
        episodes = [episode for group in groups for episode in group]
        rewards = torch.tensor(list(map(reward, episodes)))
        batch = rlcore.rollouts_to_batch(episode.turns for episode in episodes)
        batch["advantages"] = rlcore.group_advantages(rewards, args.samples)

        # 3. Drop the groups whose rewards are all equal. A replica with no row left still makes the calls below.
        by_group = rewards.view(args.groups, args.samples)
        has_signal = by_group.amax(1) > by_group.amin(1)
        batch = {name: rows[has_signal.repeat_interleave(args.samples)] for name, rows in batch.items()}
        share_kept = dp.mean(has_signal)

        # 4. Train, unless no replica has a row: Adam's momentum would still move the weights.
        report = f"reward {dp.mean(rewards):.2f}, groups kept {share_kept:.2f}"
        if share_kept:
            scores = rlcore.megatron_forward_backward(reference, batch, scorer, max_tokens=args.max_tokens)
            batch["reference_logprobs"] = scores["logprobs"]
            metrics = train_step(model, optimizer, batch, loss, dp, max_tokens=args.max_tokens)
            report += f", KL {metrics['kl']:.4f}, gradient norm {metrics['grad_norm']:.2f}"
            report += f", {metrics['tokens_saved']:.0%} of tokens saved"
        example = " -> ".join(map(repr, [episodes[0].messages[-1]["content"], *episodes[0].texts]))
        say(f"step {step}: {report}, {time.perf_counter() - began:.1f} s   {example}")


if __name__ == "__main__":
    main(parse_flags())
