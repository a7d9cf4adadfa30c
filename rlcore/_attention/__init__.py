"""One attention for packs, prefix trees and context parallelism, and rotary positions. Private to rlcore."""

from ._attend import attend
from ._rotary import Rotation
from ._runs import Runs, Segment, separate_segments
from ._sdpa import without_cudnn
