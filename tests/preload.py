"""What the fork server imports, so that no rank has to."""

import gc
import os

import pytest  # noqa: F401
import transformers

from rlcore import *  # noqa: F403  # it loads each package on first use, which would be once per rank
from rlcore._megatron import import_megatron
from tests.interpreter import speed_up_interpreter
from tests.tiny import MODELS

speed_up_interpreter()
for name, fields in MODELS.items():
    transformers.CONFIG_MAPPING[fields.get("model_type", name)]  # imports the family's configuration

if "RLCORE_TEST_TE" in os.environ:
    from tests.te import stand_in

    stand_in.install()
import_megatron()
if "RLCORE_TEST_VERL_ENGINE" in os.environ:
    from benchmarks.verl_setup import use_cpu_platform

    use_cpu_platform()
    import verl.workers.engine_workers
    import verl.workers.engine  # noqa: F401  # isort: skip
gc.freeze()
