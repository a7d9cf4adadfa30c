"""Starts verl's own `sft_trainer` on CPUs."""

import runpy
from unittest import mock

import torch.distributed as dist

import rlcore
from benchmarks.verl_setup import any_dtype, models_from_rlcore, use_cpu_platform

if __name__ == "__main__":
    rlcore.run_megatron_on_cpu()
    use_cpu_platform()
    dist.init_process_group("gloo")  # verl would name the CPU twice
    with models_from_rlcore(), any_dtype(), mock.patch.object(dist, "init_process_group"):
        runpy.run_module("verl.trainer.sft_trainer", run_name="__main__", alter_sys=True)
