"""What each stage runs. A stage has items: tests, or functions that return a table's rows."""

from typing import NamedTuple


class Checks(NamedTuple):
    """On a GPU, the tests in `paths` that are marked `gpu`. On a CPU, the few that `rehearsal` names."""

    subject: str
    paths: list[str]
    rehearsal: str  # for pytest's -k


class Timings(NamedTuple):
    """The `items()` of a module of this package."""

    subject: str
    module: str


def _in_tests_gpu(*subjects: str) -> list[str]:
    return [f"tests/gpu/test_{subject}.py" for subject in subjects]


STAGES: dict[str, Checks | Timings] = {
    "kernels": Checks(
        "Every Triton kernel and the varlen call, against float64.",
        ["tests/unit"],
        "(triton and (temperature_applies or support_replaces or ties_by_the_lower_id or interpreter))"
        " or one_call_serves_all_runs",
    ),
    "passes": Checks(
        "Gradients of packs, trees and carried prefixes, and decoding, against transformers in float64.",
        [
            *_in_tests_gpu("trees", "generation", "training", "families", "lora", "layers", "distillation"),
            "tests/functional/batching",
            "tests/functional/train/test_layouts.py",
        ],
        "plain-dense] and (trees_are or carried_prefixes_are or rollouts_logprobs)",
    ),
    "state": Checks(
        "Offload, checkpoints and export change no bit.",
        _in_tests_gpu("state", "weights", "optimizers"),
        "plain-dense] and (offload_changes or resuming_from_a_checkpoint or state_on_the_host)",
    ),
    "heads": Timings("Logprobs from hidden states and from logits, and the full KL.", "heads"),
    "training": Timings("A training pass, with and without shared prefixes.", "passes"),
    "decoding": Timings("Generation, with its prefill.", "decoding"),
    "sweeps": Timings("Tile and block sizes. The default comes first.", "sweeps"),
    "costs": Timings("The constants of the plan's cost model.", "costs"),
}
