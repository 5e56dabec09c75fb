"""Which tests `pytest --sample` keeps. CI runs everything on the oldest torch, and this sample on the newest.

The cases of a test of kernels differ in sizes, dtypes and options, which mean the same to every release. So in the
folders below, each test keeps only its first case on each Triton path. `@pytest.mark.every_version` keeps all of a
test's cases, or one more of them. Tests on the plain path, and all those in other folders, are always kept.
"""

from pathlib import Path

THINNED = [Path(__file__).parents[1] / folder for folder in ("ops", "formats", "kernels")]


def path_name(item):
    """The path that a test's fixture takes, or None."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = (parameters[fixture] for fixture in ("path", "eager", "way", "fast") if fixture in parameters)
    if "capability" in parameters:
        return "ahead of time"
    return next(named, "triton" if "kernels" in item.fixturenames else None)


def repeats(items):
    """The tests that the sample leaves out."""
    seen = set()
    for item in items:
        name = path_name(item)
        if name in (None, "plain") or item.path.parent not in THINNED:
            continue
        key = item.path, item.originalname, name
        if key in seen and not item.get_closest_marker("every_version"):
            yield item
        seen.add(key)
