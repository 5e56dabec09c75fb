"""`with_room`, by the page faults that it spares."""

import pytest

from moe_ops._runtime.frames import with_room

resource = pytest.importorskip("resource")


def faults_in_calls():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(200):
        at_depth(2, int)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def at_depth(depth, function, *args):
    return at_depth(depth - 1, function, *args) if depth else function(*args)


@pytest.mark.skipif(not hasattr(resource, "RUSAGE_THREAD"), reason="needs Linux")
def test_no_depth_makes_each_call_map_memory():
    """Without it, one of these depths has a fault for each call."""
    assert max(at_depth(depth, with_room, at_depth, 20, faults_in_calls) for depth in range(400)) < 100


def test_it_passes_any_keyword_on():
    assert with_room(dict, [("a", 1)], function=2) == {"a": 1, "function": 2}
