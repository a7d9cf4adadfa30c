"""Runs each suite in fresh processes, prints its tables and updates results.json: python -m benchmarks [SUITE ...]"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import rlcore

from . import results
from .measure import Row, device

RAW = Path("benchmarks/results")
# As a GPU's allocator does. Otherwise a contender pays for the pages that the one before it gave back.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 17)}  # so that the peak is of what was in use at once
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
# `make bench` installs TRL in a folder of its own. Unless told not to, TRL reports each trainer to the hub.
TRL_PATH = os.pathsep.join(filter(None, map(os.environ.get, ("RLCORE_BENCH_TRL", "PYTHONPATH"))))
WITH_TRL = {"PYTHONPATH": TRL_PATH, "HF_HUB_DISABLE_TELEMETRY": "1"}
# And so is verl, with the older transformers that it needs.
VERL_PATH = os.pathsep.join(filter(None, map(os.environ.get, ("RLCORE_BENCH_VERL", "PYTHONPATH"))))
WITH_VERL = {"PYTHONPATH": VERL_PATH, "VERL_ENGINE_VENDOR": "rlcore"}
# suite: module, function, ranks, environment
SUITES = {
    "launches": ("launches", "run", 1, {}),
    "logits": ("logits", "one_rank", 1, {}),
    "logits-huge-pages": ("logits", "headline", 1, HUGE_PAGES),
    "logits-tp2": ("logits", "two_ranks", 2, {}),
    "truncation": ("truncation", "run", 1, {}),
    "head-sweep": ("head_sweep", "run", 1, KEEP_MEMORY | HUGE_PAGES),
    "head": ("head", "run", 1, KEEP_MEMORY | HUGE_PAGES),
    "head-bf16": ("head", "in_bf16", 1, KEEP_MEMORY | HUGE_PAGES),
    "head-memory": ("head", "ten_times_the_tokens", 1, {}),
    "kl": ("divergence", "run", 1, KEEP_MEMORY | HUGE_PAGES),
    "kl-memory": ("divergence", "ten_times_the_tokens", 1, RETURN_MEMORY),
    "step": ("step", "samples_of_a_prompt", 1, KEEP_MEMORY),
    "step-turns": ("step", "turns_and_strangers", 1, KEEP_MEMORY),
    "delta-net": ("delta_net", "run", 1, KEEP_MEMORY),
    "carry": ("carry", "times", 1, KEEP_MEMORY),
    "carry-memory": ("carry", "memory", 1, RETURN_MEMORY),
    "branches": ("carry", "branches", 1, {}),
    "verl": ("verl_engine", "samples_of_a_prompt", 1, KEEP_MEMORY | WITH_VERL),
    "verl-turns": ("verl_engine", "turns_of_episodes", 1, KEEP_MEMORY | WITH_VERL),
    "verl-answers": ("verl_engine", "long_answers", 1, KEEP_MEMORY | WITH_VERL),
    "lora": ("lora", "run", 1, {}),
    "planning": ("planning", "packs", 1, {}),
    "planning-trees": ("planning", "trees", 1, {}),
    "transport": ("transport", "run", 2, {}),
    "weight-sync": ("weight_sync", "run", 2, KEEP_MEMORY),
    "weight-sync-memory": ("weight_sync", "memory", 2, RETURN_MEMORY),
    "loading": ("loading", "run", 2, RETURN_MEMORY),
    "replay": ("replay", "run", 1, {}),
    "generation": ("generation", "run", 1, {}),
    "grpo-step": ("grpo_step", "against_trl", 1, KEEP_MEMORY | WITH_TRL),
    "async": ("generation", "sync_against_async", 1, {}),
}


def describe_machine() -> dict[str, object]:
    on_cuda = device().type == "cuda"
    machine = {
        "processor": torch.cuda.get_device_name() if on_cuda else torch.cpu.get_capabilities()["cpu_name"],
        "isa": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "backend": rlcore.default_backend(device()),
        "python": platform.python_version(),
    }
    return machine | {name: version(name) for name in ("rlcore", "torch", "megatron-core", "transformers")}


def sweep_of_this_machine(merged: Path) -> list[Row] | None:
    sweep = results.load(merged).get("head-sweep")
    return sweep["rows"] if sweep and sweep["machine"] == describe_machine() else None


def run_suite(suite: str, path: Path, merged: Path) -> None:
    module, function, ranks, _ = SUITES[suite]
    arguments = [sweep_of_this_machine(merged)] if suite == "head" else []
    machine, commit = describe_machine(), results.commit()
    rlcore.init_distributed(tp=1 if module == "weight_sync" else ranks)
    rows = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
    if torch.distributed.get_rank() == ranks - 1:  # in a transfer, the receiver finishes last
        record = {"format": 1, "suite": suite, "commit": commit, "machine": machine, "rows": rows}
        path.write_text(json.dumps(record, indent=1))


def format_cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def print_table(rows: list[Row]) -> None:
    for case in dict.fromkeys(row["case"] for row in rows):
        of_case = [row for row in rows if row["case"] == case]
        columns = [name for name in dict.fromkeys(name for row in of_case for name in row) if name != "case"]
        cells = [[format_cell(row.get(name, "")) for name in columns] for row in of_case]
        widths = [max(map(len, column)) for column in zip(columns, *cells)]
        print(f"\n{case}")
        for first, *rest in (columns, *cells):
            aligned = [cell.rjust(width + 1) for cell, width in zip(rest, widths[1:])]
            print(f"  {first:{widths[0]}}", *aligned, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument(
        "--output",
        type=Path,
        default=RAW,
        help=f"a folder for each suite's unrounded file; any but {RAW} also gets its own results.json",
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"unknown suite {min(unknown)}")
    args.output.mkdir(parents=True, exist_ok=True)
    merged = results.COMMITTED if args.output == RAW else args.output / "results.json"
    chosen = set(args.suites or SUITES)
    if "head" in chosen and not args.worker and sweep_of_this_machine(merged) is None:
        chosen.add("head-sweep")
    for suite in filter(chosen.__contains__, SUITES):
        _, _, ranks, environment = SUITES[suite]
        path = args.output / f"{suite}.json"
        if args.worker:
            return run_suite(suite, path, merged)
        print(f"\n== {suite}", flush=True)
        if 0 < torch.cuda.device_count() < ranks:
            print(f"skipped: needs {ranks} GPUs")
            continue
        launcher = []
        if ranks > 1:
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
            launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            environment = environment | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
        command = [sys.executable, *launcher, "-m", "benchmarks", suite, "--worker", f"--output={args.output}"]
        subprocess.run(command, env=os.environ | environment, check=True)
        record = json.loads(path.read_text())
        print_table(record["rows"])
        suites = results.load(merged) | {suite: record}
        results.save({name: suites[name] for name in SUITES if name in suites}, merged)


main()
