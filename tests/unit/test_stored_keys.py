"""Some keys on disk read like messages. Rewording one would break old files, or silently skip a check on them."""

from rlcore._megatron.build._gpt import YARN_FACTOR_KEY
from rlcore._megatron.state._random import DEVICE_STREAM_KEY, HOST_STREAM_KEY
from rlcore.checkpoint._identity import ROPE_KEY
from rlcore.models.hf._save import COPIED_FILES_KEY, SEALS_KEY, SHARDS_KEY
from rlcore.models.lora._adapter import ALPHA_KEY
from rlcore.models.lora._save import CONFIG_KEY


def test_keys_keep_their_released_words():
    assert HOST_STREAM_KEY == "torch on the host"
    assert DEVICE_STREAM_KEY == "torch on the device"
    assert ROPE_KEY == "the mean log of the RoPE frequencies"
    assert YARN_FACTOR_KEY == "YaRN's attention factor"
    assert ALPHA_KEY == "LoRA's alpha of {}"
    assert COPIED_FILES_KEY == "rlcore_copied_files"
    assert SEALS_KEY == "rlcore_file_checksums"
    assert SHARDS_KEY == "rlcore_shard_sizes"
    assert CONFIG_KEY == "rlcore_config_checksum"
