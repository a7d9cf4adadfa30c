"""What the fork server imports, so that no rank has to."""

import gc
import os

import pytest  # noqa: F401
import transformers.models.auto.configuration_auto
import transformers.models.llama.configuration_llama  # noqa: F401

from rlcore._megatron import import_megatron

if "RLCORE_TEST_TE" in os.environ:
    from tests.te import stand_in

    stand_in.install()
import_megatron()
gc.freeze()
