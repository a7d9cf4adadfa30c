"""Every write to the disk and every deletion. Private to rlcore.

Other jobs may be writing to the same folder, and any of them may be killed. All that this relies on
is that a rename is atomic, as it is on network file systems too.
"""

from ._hidden import delete_folder, list_hidden, remove_abandoned
from ._reading import as_path, read_json
from ._staging import Seal, StagedFolder, seal_of
