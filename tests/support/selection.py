"""Which tests `pytest --sample` keeps. CI runs everything on the oldest torch, and this sample on the newest.

A test's cases mostly differ in sizes, dtypes, options and models, which mean the same to every release. So each test
keeps its first case. `@pytest.mark.every_version` keeps all of a test's cases, or one more of them, as it does to
compile each op and set of kernels. The tests of the compiler, of the runtime and of stored data are kept whole. Those
of the kernels' own arithmetic and addressing are left out, and so is a test or a case under `@pytest.mark.one_version`.
"""

from pathlib import Path

_TESTS = Path(__file__).parents[1]
WHOLE = [_TESTS / name for name in ("lowerings", "runtime", "test_released.py")]
LEFT_OUT = [
    *(_TESTS / "kernels" / f"test_{name}.py" for name in ("bounds", "overflow", "unwritten")),
    *(
        _TESTS / name
        for name in ("ops/head/test_loss_extremes.py", "ops/test_properties.py", "nn/test_router_extremes.py")
    ),
]


def path_name(item):
    """The path that a test's fixture takes, or None."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = (parameters[fixture] for fixture in ("path", "eager", "way", "fast") if fixture in parameters)
    return next(named, "triton" if "kernels" in item.fixturenames else None)


def repeats(items):
    """The tests that the sample leaves out."""
    seen = set()
    for item in items:
        if item.path in LEFT_OUT or item.get_closest_marker("one_version"):
            yield item
            continue
        key = item.path, item.originalname
        is_whole = item.path in WHOLE or item.path.parent in WHOLE or item.get_closest_marker("every_version")
        if key in seen and not is_whole:
            yield item
        seen.add(key)
