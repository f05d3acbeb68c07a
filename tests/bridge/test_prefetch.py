"""Reading ahead in threads: order, bounds, errors and shutdown."""

import itertools
import threading
import time

import pytest
from support import run_python, wait_for

from tensorspan import bridge
from tensorspan.bridge._base.prefetch import map_ahead, read_ahead


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def recorded(numbers, made):
    try:
        for number in numbers:
            made.append(number)
            yield number
    finally:
        made.append("closed")


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetch_runs_ahead_by_its_depth_and_closes_its_source(depth):
    made = []
    items = bridge.prefetch(recorded(itertools.count(), made), depth)
    assert next(items) == 0
    wait_for(lambda: len(made) > depth, "the thread", 30)
    time.sleep(0.05)
    items.close()
    assert made == [*range(depth + 1), "closed"]


def test_an_error_comes_after_the_items_before_it():
    def divide(number):
        return 6 // (3 - number)

    for items in (bridge.prefetch(map(divide, range(9))), map_ahead(divide, range(9))):
        assert [next(items) for _ in range(3)] == [2, 3, 6]
        with pytest.raises(ZeroDivisionError):
            next(items)


def test_streams_are_read_at_once_and_yielded_in_order():
    all_running = threading.Barrier(3, timeout=30)

    def stream(start):
        all_running.wait()
        yield from range(start, start + 10)

    assert list(read_ahead(map(stream, range(0, 90, 10)), threads=3)) == list(range(90))


def test_a_later_stream_stops_at_the_capacity_and_never_starves_the_first():
    made = []

    def first():
        wait_for(lambda: len(made) >= 5, "the second stream to fill the buffer", 30)
        yield from "abcd"
        yield len(made)

    items = read_ahead([first(), recorded(range(99), made)], threads=2, capacity=50, size_of=lambda item: 10)
    assert list(items) == [*"abcd", 5, *range(99)]


def test_a_blocked_source_is_cancelled_when_the_consumer_stops():
    blocked, woken = threading.Event(), threading.Event()

    def source():
        yield 1
        blocked.set()
        woken.wait(30)

    items = bridge.prefetch(source(), cancel=woken.set)
    assert next(items) == 1 and blocked.wait(30)
    items.close()
    assert woken.is_set()


def test_a_program_can_exit_while_it_reads_ahead():
    code = """
        import itertools
        from tensorspan.bridge._base.prefetch import read_ahead

        items = read_ahead([itertools.count(), itertools.count()], threads=2, capacity=4)
        print(next(items))
    """
    assert run_python(code, "timeout", "60").stdout == "0\n"
