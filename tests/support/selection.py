"""Which tests `pytest --sample` keeps. CI runs everything on the oldest torch, and this sample on the newest.

A test's cases mostly differ in sizes, dtypes, options and models, which mean the same to every release. So each test
keeps its first case, and its first compiled one. `@pytest.mark.every_version` keeps all of a test's cases, or one more
of them. The tests of the compiler, of the runtime and of stored data are kept whole.
"""

from pathlib import Path

WHOLE = [Path(__file__).parents[1] / name for name in ("lowerings", "runtime", "test_released.py")]


def path_name(item):
    """The path that a test's fixture takes, or None."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = (parameters[fixture] for fixture in ("path", "eager", "way", "fast") if fixture in parameters)
    return next(named, "triton" if "kernels" in item.fixturenames else None)


def repeats(items):
    """The tests that the sample leaves out."""
    seen = set()
    for item in items:
        key = item.path, item.originalname, path_name(item) == "compiled"
        is_whole = item.path in WHOLE or item.path.parent in WHOLE or item.get_closest_marker("every_version")
        if key in seen and not is_whole:
            yield item
        seen.add(key)
