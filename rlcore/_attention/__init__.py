"""One attention for packs, prefix trees, context parallelism and decoding, and rotary positions.

Private to rlcore.
"""

from ._attend import attend
from ._decode import PAGE
from ._flash import is_flash_attention_2
from ._page_tables import DevicePageTables
from ._paged import PagedRuns, Span, attend_paged
from ._rotary import Rotation
from ._runs import Runs, Segment, common_length, separate_segments
from ._varlen import why_runs_are_slow
