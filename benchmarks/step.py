"""A whole forward and backward pass of SmolLM2, against Megatron's own logits and cross-entropy."""

from typing import Any

import torch

import rlcore

from .measure import Contender, Row, compare, device
from .truncation import MODEL

ROWS, WIDTH = 4, 128


def run() -> list[Row]:
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    torch.manual_seed(0)
    model = rlcore.wrap_ddp(
        rlcore.load_pretrained(MODEL, dtype=torch.bfloat16 if device().type == "cuda" else torch.float32)
    )
    model[0].config.finalize_model_grads_func = finalize_model_grads
    columns = torch.arange(WIDTH, device=device()).expand(ROWS, WIDTH)
    ids = torch.randint(49152, (ROWS, WIDTH), device=device())

    def case(title: str, lengths: list[int], prompt_share: float) -> list[Row]:
        ends = torch.tensor(lengths, device=device())
        mask = (columns > (prompt_share * ends)[:, None]) & (columns < ends[:, None])
        batch = {"input_ids": ids, "input_lengths": ends, "token_mask": mask}

        def forward_step(_: Any, chunk: Any) -> Any:
            def loss(losses: torch.Tensor) -> Any:
                mean = (losses * mask.roll(-1, 1)).sum() / mask.sum()
                return mean, {"loss": mean.item()}

            return chunk(ids, columns, None, labels=ids.roll(-1, 1)), loss

        def megatron() -> dict[str, float]:
            sizes = {"num_microbatches": 1, "seq_length": WIDTH, "micro_batch_size": ROWS}
            return get_forward_backward_func()(
                forward_step_func=forward_step, data_iterator=None, model=model, **sizes
            )[0]

        def ours(**cutting: int) -> dict[str, float]:
            return rlcore.megatron_forward_backward(model, batch, rlcore.LossPostProcessor(rlcore.NLLLoss()), **cutting)

        runs = {"Megatron": megatron, "rlcore": lambda: ours(micro_batch_size=ROWS)}
        if min(lengths) < WIDTH:
            runs["rlcore, packed"] = lambda: ours(max_tokens=ROWS * WIDTH)
        losses = [run()["loss"] for run in runs.values()]
        assert max(losses) - min(losses) < 0.05, losses
        return compare(
            title, {name: Contender(run, reset=model[0].zero_grad_buffer) for name, run in runs.items()}, 3, warm=False
        )

    full = case("4 rows of 128, every token scored", [WIDTH] * ROWS, 0)
    return full + case("rows of 128, 96, 64 and 32, the first half of each a prompt", [128, 96, 64, 32], 0.5)
