"""Keeps a row's k best keys while its logits stream by. _ordering.py defines keys, and codes are
their top halves.

Each row has `room` in memory for several times k keys. Logits that beat `floor`, the code of the
k-th best as last seen, are appended there. When the room is full, the best k stay and the floor
rises. A row of V logits fills it about log(V / k) times, so most blocks only compare and count.
"""

import triton
import triton.language as tl

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

NO_KEY = tl.constexpr(-(2**63))
_BEST_KEY = tl.constexpr(2**63 - 1)
_NAN_CODE = tl.constexpr(0x7FC00000)


@triton.jit
def encode(x):
    words = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x != x, _NAN_CODE, words ^ ((words >> 31) & 0x7FFFFFFF))


@triton.jit
def logits_of(keys):
    """-inf where there is no key."""
    codes = (keys >> 32).to(tl.int32)
    logits = (codes ^ ((codes >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    return tl.where(keys == NO_KEY, -float("inf"), logits)


@triton.jit
def start_selection(top_keys, k, room, ROOM: tl.constexpr):
    """Moves the earlier tiles' keys into the room. Returns their number and the floor."""
    slots = tl.arange(0, ROOM)
    keys = tl.load(top_keys + slots, slots < k, NO_KEY)
    tl.store(room + slots, keys, keys != NO_KEY)  # missing keys come last
    floor = (tl.min(tl.where(slots < k, keys, _BEST_KEY)) >> 32).to(tl.int32)
    return tl.sum((keys != NO_KEY).to(tl.int32)), floor


@triton.jit
def _keep_best(room, held, k, floor, spilled, ROOM: tl.constexpr):
    """Leaves k of the `held` keys. Returns the new floor and count of spilled ties."""
    tl.debug_barrier()  # every warp has appended its keys
    slots = tl.arange(0, ROOM)
    keys = tl.load(room + slots, slots < held, NO_KEY)

    # 1. Raise a cut, bit by bit from the top, until just k keys reach it. Keys are distinct.
    cut = tl.full((), NO_KEY, tl.int64)
    bit = tl.full((), 63, tl.int64)
    reaching = held
    while reaching > k:
        trial = cut ^ (tl.full((), 1, tl.int64) << bit)
        count = tl.sum((keys >= trial).to(tl.int32))
        cut = tl.where(count >= k, trial, cut)
        reaching = tl.where(count >= k, count, reaching)
        bit -= 1
    stays = keys >= cut

    # 2. Ties with the old floor count only if it has not moved.
    new_floor = (tl.min(tl.where(stays, keys, _BEST_KEY)) >> 32).to(tl.int32)
    ties = tl.sum((~stays & ((keys >> 32) == new_floor)).to(tl.int32))
    spilled = tl.where(new_floor == floor, spilled, 0) + ties

    tl.debug_barrier()  # every warp has read the room
    tl.store(room + tl.cumsum(stays.to(tl.int32), 0) - 1, keys, stays)
    return new_floor, spilled


@triton.jit
def select_from_block(x, ids, waiting, room, held, k, floor, spilled, ROOM: tl.constexpr):
    """Takes the logits where `waiting` is true.

    Ids only rise, so one that ties with the floor loses.
    """
    codes = encode(x)
    unfinished = held >= 0  # true, with the loop's type
    while unfinished:
        # One reduction counts both the ties and the better logits.
        counts = tl.sum(
            tl.where(waiting & (codes >= floor), tl.where(codes == floor, 1 << 16, 1), 0)
        )
        spilled += counts >> 16
        better = counts & 0xFFFF
        waiting &= codes > floor
        if better > 0:
            places = held + tl.cumsum(waiting.to(tl.int32), 0) - 1
            keys = (codes.to(tl.int64) << 32) | (~ids).to(tl.uint32, bitcast=True).to(tl.int64)
            tl.store(room + places, keys, waiting & (places < ROOM))
            waiting &= places >= ROOM
        held += better
        unfinished = held > ROOM
        if unfinished:
            floor, spilled = _keep_best(room, tl.minimum(held, ROOM), k, floor, spilled, ROOM)
            held = k
    return held, floor, spilled


@triton.jit
def finish_selection(top_keys, k, room, held, floor, spilled, ROOM: tl.constexpr):
    """Moves the best keys out of the room. Returns the count of spilled ties."""
    if held > k:
        floor, spilled = _keep_best(room, held, k, floor, spilled, ROOM)
    tl.debug_barrier()
    slots = tl.arange(0, ROOM)
    present = slots < tl.minimum(held, k)
    tl.store(top_keys + slots, tl.load(room + slots, present), present)
    return spilled
