"""A gated delta net's convolution and recurrence, for packs, prefix trees and decoding.

Private to rlcore.
"""

from ._recur import RecurrentStates, recur
from ._slots import Leg, SlotRuns, recur_in_slots
from ._strands import Exits, Strands, strands_of
