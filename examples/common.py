"""Flags and start-up that the examples share."""

import argparse
import contextlib
from typing import Any

import torch
import torch.distributed as dist

import rlcore

DTYPE_HELP = "of the weights; auto is the model's own on CUDA, and float32 without"
PARALLELISMS = {"tp": "tensor", "pp": "pipeline", "vpp": "virtual pipeline", "cp": "context", "ep": "expert"}


def make_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help=DTYPE_HELP)
    for flag, kind in PARALLELISMS.items():
        parser.add_argument(f"--{flag}", type=int, default=1, help=f"{kind} parallel size")
    parser.add_argument("--max-tokens", type=int, default=1024, help="computed per microbatch")
    parser.add_argument("--lr", type=float, default=2e-5, help="learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for prompts and sampling")
    return parser


def start(args: argparse.Namespace) -> tuple[list[Any], Any, rlcore.DataParallel]:
    """Returns this rank's part of the model, the tokenizer, and its place among the replicas."""
    dp = rlcore.init_distributed(tp=args.tp, pp=args.pp, vpp=args.vpp, cp=args.cp, ep=args.ep, seed=args.seed)
    from transformers import AutoTokenizer

    return load_model(args), AutoTokenizer.from_pretrained(args.model), dp


def on_cuda() -> bool:
    return dist.get_backend() == "nccl"


def load_model(args: argparse.Namespace, head: str = "lm", name: str | None = None) -> list[Any]:
    name = name or args.model
    if args.dtype != "auto":
        return rlcore.load_pretrained(name, dtype=getattr(torch, args.dtype), head=head)
    if on_cuda():
        model = rlcore.load_pretrained(name, dtype="auto", head=head)
        if not model[0].config.fp16:
            return model
        del model  # in float16, loss scaling would skip a short run's steps while it looks for a scale
    return rlcore.load_pretrained(name, dtype=torch.float32, head=head)


def limit_vocabulary(model: list[Any], args: argparse.Namespace, tokenizer: Any) -> None:
    """For the engine and the trainer alike. Many models have more embeddings than their tokenizer has ids."""
    from transformers import AutoConfig

    known = max(tokenizer.get_vocab().values()) + 1
    rlcore.set_vocab_size(model, min(known, AutoConfig.from_pretrained(args.model).vocab_size))


def end_tokens(args: argparse.Namespace, tokenizer: Any) -> list[int | str]:
    """The checkpoint's and the tokenizer's: a chat model often has several, and each file may name only some."""
    from transformers import AutoConfig, GenerationConfig

    if tokenizer.eos_token_id is not None:
        return ["eos", tokenizer.eos_token_id]
    configs: list[Any] = [AutoConfig.from_pretrained(args.model)]
    with contextlib.suppress(OSError):
        configs.append(GenerationConfig.from_pretrained(args.model))
    return ["eos"] if any(config.eos_token_id is not None for config in configs) else []  # the engine would refuse


def make_trainable(model: list[Any], lr: float) -> tuple[list[Any], Any]:
    """Megatron's DDP and its distributed Adam."""
    model = rlcore.wrap_ddp(model, shard_optimizer=True)
    return model, rlcore.make_optimizer(model, lr=lr, weight_decay=0.0)


def train_step(
    model: list[Any],
    optimizer: Any,
    batch: dict[str, Any],
    post_processor: Any,
    dp: rlcore.DataParallel,
    **options: Any,
) -> dict[str, float]:
    """Adds "tokens_saved" to the metrics: the share of all replicas' tokens that rlcore did not have to compute."""
    metrics = rlcore.megatron_forward_backward(model, batch, post_processor, report=True, **options)
    report = metrics.pop("report")
    tokens, computed = dp.mean(report.tokens), dp.mean(report.computed_tokens)
    metrics["tokens_saved"] = 1 - computed / tokens if tokens else 0.0
    return metrics | rlcore.optimizer_step(model, optimizer)


def say(text: str = "") -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
