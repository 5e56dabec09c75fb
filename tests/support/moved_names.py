"""Loads `lowerings` again and again, each time as if one private name that it uses had moved or changed its signature.

PyTorch needs those names itself, so they are changed where our source spells them. It registers and unregisters
lowerings, so it belongs in a process of its own: `python -m tests.support.moved_names` prints one line for each use.
"""

import ast
import contextlib
import copy
import functools
import importlib
import itertools
import sys
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch._inductor import compile_fx, config, lowering
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

import moe_ops
from moe_ops._runtime import compiler, guard

from . import reference
from .cases import Maker
from .compare import assert_matches, assert_near
from .graphs import handwritten, layer_inputs, swiglu

ROOT = Path(moe_ops.__file__).parents[1]
PACKAGE = "moe_ops._lowerings"
# Only the imports of these are tried. Most run only where there are kernels, inside the guard of each op's lowering.
# Once `offsets.py` is attached nothing could stand in for it, as a write would land in the wrong place.
ONLY_IMPORTS = {"offsets.py", "ops.py", "runner.py", "template.py"}
# Private, though nothing in their spelling says so.
UNMARKED = {"fake_mode", "maybe_as_int", "output_node"}
_BOXES = itertools.count()


class Use(NamedTuple):
    file: Path
    name: str
    change: str  # "moved", or "called" for a signature

    def __str__(self):
        return f"{self.file.relative_to(ROOT)}: {self.name} {self.change}"


def is_private(name):
    parts = name.split(".")
    return "experimental" in parts or any(part.startswith("_") and not part.endswith("__") for part in parts)


def private_nodes(tree):
    """Each import of a private name of PyTorch's or Triton's, and each attribute that is private or of such a name."""
    imported = {
        alias.asname or alias.name: alias
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (package := (node.module or "").split(".")[0]) in ("torch", "triton")
        for alias in node.names
        if is_private(f"{node.module}.{alias.name}") or (package == "triton" and "runtime" in node.module)
    }

    def reaches(node):
        if isinstance(node, ast.Name):
            return node.id in imported
        if not isinstance(node, ast.Attribute) or node.attr.startswith("__") or hasattr(dict, node.attr):
            return False
        owner = ast.unparse(node.value)
        if node.attr in ("_asdict", "_replace") or owner in ("self", "_moe") or owner.startswith("torch.ops.moe"):
            return False
        is_within = owner in imported or (owner.startswith("torch.") and is_private(owner))
        return is_private(node.attr) or node.attr in UNMARKED or is_within

    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node in imported.values():
            yield node.name, "moved", node
        elif isinstance(node, ast.Attribute) and reaches(node):
            yield node.attr, "moved", node
        elif isinstance(node, ast.Call) and reaches(node.func):
            yield ast.unparse(node.func).rpartition(".")[2], "called", node


def uses():
    for file in sorted((ROOT / "lowerings").rglob("*.py")):
        only_imports = file.parent.name == "lowerings" and file.name in ONLY_IMPORTS
        nodes = private_nodes(ast.parse(file.read_text()))
        found = {
            Use(file, name, change) for name, change, node in nodes if isinstance(node, ast.alias) or not only_imports
        }
        yield from sorted(found)


def with_a_new_parameter(*, new):
    raise AssertionError("no caller passes it")


def changed_code(use):
    tree = ast.parse(use.file.read_text())
    for name, change, node in list(private_nodes(tree)):
        if (name, change) != (use.name, use.change):
            continue
        if isinstance(node, ast.alias):
            node.name, node.asname = f"{name}_has_moved", node.asname or name
        elif isinstance(node, ast.Attribute):
            node.attr += "_has_moved"
        else:
            node.func = ast.parse("__import__('__main__').with_a_new_parameter", mode="eval").body
    return compile(ast.fix_missing_locations(tree), use.file, "exec")


@contextlib.contextmanager
def freshly_loaded(use):
    """Inductor as it was before moe_ops attached to it, and `use` changed in the modules that are loaded next."""
    with contextlib.ExitStack() as stack:
        patch = lambda *target: stack.enter_context(mock.patch.object(*target))  # noqa: E731
        for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
            del sys.modules[name]
        for registry in (lowering.lowerings, custom_backend_passes):
            stack.enter_context(mock.patch.dict(registry))
        for patterns in (pre_grad.efficient_conv_bn_eval_pass, joint_graph.patterns):
            patch(patterns, "patterns", copy.copy(patterns.patterns))
            patterns.patterns.update({key: list(entries) for key, entries in patterns.patterns.items()})
        patch(FxGraphHashDetails, "__init__", FxGraphHashDetails.__init__)
        patch(guard, "_warned", set())
        get_code = SourceFileLoader.get_code
        is_changed = lambda loader: use and Path(loader.path) == use.file  # noqa: E731
        patch(SourceFileLoader, "get_code", lambda *a: changed_code(use) if is_changed(a[0]) else get_code(*a))
        for part in (compiler.repairs_offsets, compiler.keys_float_guards, compiler.install_lowerings):
            part.cache_clear()
        torch.compiler.reset()
        yield


def without_code_generation(module, inputs, **settings):
    with torch._guards.detect_fake_mode(inputs):
        post_grad.post_grad_passes(module, is_inference=False)
    return torch._functorch.aot_autograd.make_boxed_func(module)


def compiled(function, **options):
    backend = importlib.import_module(f"{PACKAGE}.backend").backend
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def product():
    make = Maker(torch.float32, "cpu")
    inputs = make.data(5, 4).detach(), make.data(2, 4, 3).detach(), make.ints([2, 4])
    assert_matches(compiled(moe_ops.grouped_mm), reference.grouped_mm, inputs, tolerance=1e-5)
    return inputs


def explanation():
    assert moe_ops.explain(moe_ops.grouped_mm, *product()).forward in (["torch.ops.moe._grouped_mm"], ["unknown"])


def passes():
    def model(layer, x, ids, probs, w_up, w_down, head, target):
        hidden = layer(x, ids, probs, w_up, w_down) @ head.T
        # An ATen call amid a pattern makes the passes read its schema.
        return F.cross_entropy(hidden, torch.ops.aten.clone.default(target))

    make = Maker(torch.float32, "cpu")
    inputs = *layer_inputs("cpu", torch.float32), make.data(20, 16), make.labels((13,), 20)
    ours, exact = (functools.partial(model, layer) for layer in (handwritten, reference.experts))
    assert_matches(compiled(ours), exact, inputs, tolerance=1e-4)


def symbolic_sizes():
    hidden = torch.randn(6, 8)
    data, scale = compiled(lambda h: moe_ops.quantize(swiglu(h), (1, -1)), dynamic=True)(hidden)
    assert_near(data.double() * scale, swiglu(hidden.double()), 0.05)


def symbolic_weights():
    def loss(x, w, target):
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(x @ w, target)

    make = Maker(torch.float32, "cpu")
    inputs = make.data(5, 4).detach(), make.data(4, 3).detach(), make.labels((5,), 3)
    assert_matches(compiled(loss, dynamic=True), loss, inputs, tolerance=1e-5)


def copied():
    from moe_ops._lowerings.passes.snapshot import snapshot

    x = torch.randn(3)
    assert torch.equal(compiled(lambda x: snapshot(x))(x), x)


def repeats():
    make = Maker(torch.float32, "cpu")
    x, w, offsets = make.data(5, 4).detach(), make.data(2, 4, 3, dtype=torch.float64).detach(), make.ints([2, 4])

    def twice(product, x, w):
        first = product(x, w, offsets)
        return first + product(first @ x[:3], w, offsets)

    ours, exact = (functools.partial(twice, each) for each in (moe_ops.grouped_mm, reference.grouped_mm))
    assert_matches(compiled(ours), exact, (x, w), tolerance=1e-5)


# The cheapest first.
PASSES = [symbolic_weights, symbolic_sizes, passes]
PROGRAMS = {
    "backend.py": [product],
    "cache.py": [product],
    "explain.py": [explanation],
    "repeats.py": [repeats],
    "snapshot.py": [copied],
}


def run(program):
    inner = without_code_generation if program in (*PASSES, repeats) else compile_fx.compile_fx_inner
    with mock.patch.object(compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=inner)):
        program()


def warnings_of(use, programs, detached):
    """Runs programs, which check their results, until one has warned."""
    with freshly_loaded(use), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "moe_ops cannot attach")
        count = lambda: sum("moe_ops cannot attach" in str(each.message) for each in caught)  # noqa: E731
        compiler.install_lowerings()
        if count():
            # Whichever name keeps a file from attaching, the state is the same, and one program shows it.
            programs = [] if use.file in detached else [product]
            detached.add(use.file)
        for program in programs:
            run(program)
            if count():
                break
        return min(count(), 1)


def main():
    for library in (pre_grad, joint_graph):
        library.lazy_init()
    init_backend_registration()
    detached = set()
    # A cache hit would skip the passes.
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        everything = dict.fromkeys(itertools.chain(PASSES, *PROGRAMS.values()))
        print("nothing changed:", warnings_of(None, everything, detached))
        for use in uses():
            print(
                f"{use}:",
                warnings_of(use, PROGRAMS.get(use.file.name, PASSES), detached),
                flush=True,
            )


if __name__ == "__main__":
    main()
