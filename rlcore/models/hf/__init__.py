"""Hugging Face model folders: their config, weights and tokenizer, read and written."""

from ._architecture import (
    Architecture,
    check_divisible,
    check_routing,
    is_saved_as,
    read_architecture,
    warn_of_ignored_fields,
)
from ._fill import check_head, copy_weights, stays_tied, warn_of_unused_tensors
from ._folder import ModelFolder, read_tokenizer_files
from ._rope import Rope, join_frequencies
from ._save import save_pretrained
from ._saved_config import changed_settings
