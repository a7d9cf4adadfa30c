"""What the stages of times share: sizes, the random model, and a comparison that outlasts a failing contender."""

import functools
import importlib.util
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rlcore

from ..measure import Contender, Row, compare, device
from ..step import dtype

Items = dict[str, Callable[[], list[Row]]]
ON_GPU = torch.cuda.is_available()
HAS_LIGER = ON_GPU and importlib.util.find_spec("liger_kernel") is not None
_COLUMNS = ("contender", "ms", "min_ms", "max_ms", "ratio", "extra_mib")


def scaled(count: int, by: int = 64) -> int:
    """A size for a GPU, or a small part of it for the rehearsal."""
    return count if ON_GPU else max(1, count // by)


def max_tokens() -> int:
    """transformers keeps some 30 GB of activations for 8,192 tokens of this model."""
    small_card = ON_GPU and torch.cuda.get_device_properties().total_memory < 64e9
    return scaled(4096 if small_card else 8192)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rehearsal only traces, which needs no C++ compiler."""
    return torch.compile(function, dynamic=False, backend="inductor" if ON_GPU else "eager")


def model_config() -> Any:
    """Qwen3-1.7B's shape."""
    from transformers import Qwen3Config

    return Qwen3Config(
        vocab_size=scaled(151936),
        hidden_size=scaled(2048),
        intermediate_size=scaled(6144),
        num_hidden_layers=scaled(28, by=14),
        num_attention_heads=scaled(16, by=4),
        num_key_value_heads=scaled(8, by=4),
        head_dim=scaled(128, by=16),
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    )


def _model_folder() -> Path:
    """Random weights, saved once for all stages, whose temporary folder is the report's own."""
    from transformers import AutoModelForCausalLM

    folder = Path(tempfile.gettempdir(), "model")
    if not folder.exists():
        torch.manual_seed(0)
        with device():
            model = AutoModelForCausalLM.from_config(model_config(), dtype=dtype())
        model.save_pretrained(unfinished := tempfile.mkdtemp())
        Path(unfinished).rename(folder)
    return folder


@functools.cache
def our_model(*, training: bool) -> list[Any]:
    model = rlcore.load_pretrained(_model_folder(), dtype=dtype())
    return rlcore.wrap_ddp(model) if training else model


@functools.cache
def their_model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(_model_folder(), dtype=dtype()).to(device())


def random_tokens(count: int) -> Tensor:
    return torch.randint(1, model_config().vocab_size, (count,))


def race(contenders: dict[str, Contender], rounds: int, tolerance: float | None = None) -> list[Row]:
    """As `compare`, but a contender that fails gets a row with its error, and the others are still timed.

    With `tolerance`, a run returns tensors, which may differ from the first contender's by that share of their norm.
    A floor returns None.
    """
    working, failures, expected = {}, [], None
    for name, contender in contenders.items():
        try:
            contender.reset()
            result = contender.run()  # also compiles and warms up
            if tolerance is not None and result is not None:
                expected = expected or (name, [tensor.clone() for tensor in result])
                _assert_close(result, *expected, tolerance)
            working[name] = contender
        except Exception:
            failures.append({"contender": name, "ms": "failed", "error": traceback.format_exc(limit=-6)})
        result = None
    del expected
    rows = compare("", working, rounds if ON_GPU else 1, warm=False) if working else []
    return [{column: row[column] for column in _COLUMNS} for row in rows] + failures


def _assert_close(result: list[Tensor], first: str, expected: list[Tensor], tolerance: float) -> None:
    for index, (got, wanted) in enumerate(zip(result, expected, strict=True)):
        error = float((got.float() - wanted.float()).norm() / wanted.float().norm())
        assert error < tolerance, f"result {index} differs from that of {first} by {error:.1e} of its norm"


def tolerance(in_bf16: float) -> float:
    return in_bf16 if dtype() == torch.bfloat16 else 1e-3
