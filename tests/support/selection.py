"""Which tests CI runs: everything on the oldest torch, `pytest --sample` on the newest, and `--short` between them.

A test's cases mostly differ in sizes, dtypes, options and models, which mean the same to every release. So in the
sample each test keeps its first case. `@pytest.mark.every_version` keeps all of a test's cases, or one more of them, as
it does to compile each op and set of kernels. The tests of the compiler, of the runtime and of stored data are kept
whole. Those of the kernels' own arithmetic and addressing are left out, and so is a test or a case under
`@pytest.mark.one_version`.
"""

from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
WHOLE = [_TESTS / name for name in ("lowerings", "runtime", "test_released.py")]
LEFT_OUT = [
    *(_TESTS / "kernels" / f"test_{name}.py" for name in ("bounds", "overflow", "unwritten")),
    *(
        _TESTS / name
        for name in ("ops/head/test_loss_extremes.py", "ops/test_properties.py", "nn/test_router_extremes.py")
    ),
]
# Whole tests, or single cases.
SHORT = [
    "test_autograd_grad_twice_and_then_no_more",
    "test_a_checkpointed_model_in_mixed_precision",
    "test_code_blocks[README.md]",
    "test_training_runs_the_kernels",
    "test_an_optimised_model_with_adapters_compiles_whole",
    "test_compiled_experts_are_fused",
    "test_the_example_learns",
    "test_the_self_check_runs_the_kernels",
    "test_handwritten_layer_runs_the_kernels_of_experts",
    "test_token_counts_share_one_compilation",
    "test_backend_runs_our_kernels",
    "test_generated_code",
    "test_triton_deals_weights_as_the_kernels_expect",
    "test_every_value_gives_what_eager_does[divergence-beta]",
    "test_a_stored_program_gives_its_values[layer_nvfp4_lora]",
    "test_a_stored_program_gives_its_values[parallel_lora]",
]


def beyond_short(items):
    """The tests that the short set leaves out."""
    if missing := set(SHORT) - {name for item in items for name in (item.name, item.originalname)}:
        raise pytest.UsageError(f"--short names tests that were not found: {sorted(missing)}")
    return [item for item in items if item.name not in SHORT and item.originalname not in SHORT]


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
        # Only the sample's environment has the libraries that own the quantised formats.
        if key in seen and not (is_whole or item.path.stem.endswith("_owners")):
            yield item
        seen.add(key)
