"""Reusable storage for the short-lived personal data of matches, encrypted like the vault.

Like a vault row, a slot never moves or changes size, so SQLite leaves no stale copy of it. An
erased slot is zeroed and put on a free list, and a later value of a similar size overwrites it.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.schema import free_slots, slots
from standoff_server.store.db.vault import Vault

_TERMINATOR = b"\x01"  # separates a value from its padding of zeros
_MIN_SIZE_STEP = 32
_CLAIM_FREE_SLOTS = (
    delete(free_slots)
    .where(
        free_slots.c.id.in_(
            select(free_slots.c.id)
            .where(free_slots.c.size.between(bindparam("min_size"), bindparam("max_size")))
            .order_by(free_slots.c.size)
            .limit(bindparam("count"))
        )
    )
    .returning(free_slots.c.id, free_slots.c.size)
)
_OVERWRITE_SLOT = update(slots).where(slots.c.id == bindparam("slot_id"))


def _round_up_to_size_class(byte_count: int) -> int:
    """Round up to one of eight sizes per power of two."""
    step = max(_MIN_SIZE_STEP, 1 << byte_count.bit_length() >> 4)
    return -(-byte_count // step) * step


def write_slots(connection: Connection, vault: Vault, values: Sequence[bytes]) -> list[int]:
    """Store `values`, in free slots where possible, and return their slot ids."""
    indexes_by_size = defaultdict(list)
    for index, value in enumerate(values):
        byte_count = len(value) + vault.overhead_bytes + len(_TERMINATOR)
        indexes_by_size[_round_up_to_size_class(byte_count)].append(index)
    slot_ids = [0] * len(values)

    def fill_slot(index: int, slot_id: int, size: int) -> bytes:
        slot_ids[index] = slot_id
        return (vault.encrypt_value(slot_id, values[index]) + _TERMINATOR).ljust(size, b"\0")

    for size, indexes in indexes_by_size.items():
        size_range = {"min_size": size, "max_size": size + size // 2, "count": len(indexes)}
        if reused_rows := [
            {"slot_id": slot_id, "data": fill_slot(indexes.pop(), slot_id, slot_size)}
            for slot_id, slot_size in connection.execute(_CLAIM_FREE_SLOTS, size_range).all()
        ]:
            connection.execute(_OVERWRITE_SLOT, reused_rows)
        if indexes:
            new_slots = zip(indexes, advance_counter(connection, "id", len(indexes)), strict=True)
            rows = [(slot_id, fill_slot(index, slot_id, size)) for index, slot_id in new_slots]
            insert_rows(connection, slots, rows)
    return slot_ids


def decode_slot(vault: Vault, slot_id: int, data: bytes) -> bytes:
    """Return the value in a slot's `data`.

    Select `data` in the same statement as `slot_id`: by the next one, the slot may be reused.
    """
    return vault.decrypt_value(slot_id, data.rstrip(b"\0").removesuffix(_TERMINATOR))


def erase_slots(connection: Connection, slot_ids: Sequence[int]) -> None:
    """Zero and free the slots on SQLite. PostgreSQL reuses the space of deleted rows itself."""
    for chunk in split_into_chunks(slot_ids):
        condition, size = slots.c.id.in_(chunk), func.length(slots.c.data)
        if connection.dialect.name == "sqlite":
            connection.execute(update(slots).where(condition).values(data=func.zeroblob(size)))
            freed = select(slots.c.id, size).where(condition)
            connection.execute(insert(free_slots).from_select(["id", "size"], freed))
        else:
            connection.execute(delete(slots).where(condition))
