"""Type checkers must find an error on each line that is marked, and on no other."""

from typing_extensions import assert_type

from django_distlock import Lease, Lock, single_instance, transaction_lock


@single_instance
def bare(seats: int, *, hall: str = "main") -> str:
    return hall * seats


@single_instance(key="{seats}", on_busy="skip", once_per="5m")
def called(seats: int) -> float:
    return seats / 2


@single_instance(wait=5)
async def awaited(seats: int) -> bytes:
    return bytes(seats)


class Shop:
    @single_instance(atomic=True)
    def method(self, seats: int) -> int:
        return seats


async def use() -> None:
    assert_type(bare(1, hall="side"), str | None)
    assert_type(called(seats=1), float | None)
    assert_type(await awaited(1), bytes | None)
    assert_type(Shop().method(1), int | None)
    bare("one")  # refused
    called()  # refused
    await awaited(seat=1)  # refused
    Shop().method(1, 2)  # refused
    single_instance(once=5)  # refused
    with Lock("a") as lease, lease.atomic(), transaction_lock("b"):
        assert_type(lease, Lease)
    async with Lock("a") as other:
        assert_type(other.token, int)
