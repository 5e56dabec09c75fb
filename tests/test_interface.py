"""The direction of imports, and where private interfaces are used."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A module may import from its own layer and from those before it. Modules not named here come before all.
LAYERS = [
    ("moe_ops._runtime",),
    ("moe_ops._kernels", "moe_ops._plain", "moe_ops._formats", "moe_ops._values"),
    ("moe_ops._ops",),
    ("moe_ops._functions", "moe_ops._explain", "moe_ops._stored"),
    ("moe_ops.nn",),
    ("moe_ops.parallel", "moe_ops.integrations"),
    ("moe_ops.__main__",),
]


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def layer_of(name):
    return next((place for place, packages in enumerate(LAYERS) if within(name, packages)), -1)


@functools.cache
def imports():
    """(module, imported name) for every import statement that can run, those inside functions included."""
    found = []
    for file in sorted([*ROOT.glob("moe_ops/**/*.py"), *ROOT.glob("lowerings/**/*.py")]):
        *package, stem = file.relative_to(ROOT).with_suffix("").parts
        module = ".".join(package if stem == "__init__" else [*package, stem])
        tree = ast.parse(file.read_text())
        tree.body = [each for each in tree.body if not ast.unparse(each).startswith("if TYPE_CHECKING:")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(package))
                found += [(module, f"{source}.{alias.name}") for alias in node.names]
    return found


def test_imports_run_one_way():
    ours = [(module, name) for module, name in imports() if within(name, ["moe_ops"]) and module != "moe_ops"]
    highest = {module: 3 if within(module, ["lowerings"]) else layer_of(module) for module, _ in ours}
    assert ("moe_ops._functions", "moe_ops._ops") in ours
    assert [(module, name) for module, name in ours if layer_of(name) > highest[module]] == []


@pytest.mark.parametrize(
    ("package", "users"),
    [
        ("lowerings", ["lowerings", "moe_ops._runtime.compiler"]),
        ("torch._inductor", ["lowerings"]),
        ("triton", ["lowerings", "moe_ops._kernels", "moe_ops._runtime"]),
        ("transformers", ["moe_ops.integrations.transformers"]),
    ],
)
def test_who_may_import(package, users):
    importers = {module for module, name in imports() if within(name, [package])}
    assert importers
    assert [module for module in importers if not within(module, users)] == []


def test_private_names_are_under_the_guard():
    """`lowerings` is loaded under it whole, and the Gluon kernels only on the releases of Triton that they know."""
    private, found = re.compile(r"(torch|triton)(?!\.ops\.moe)\b[\w.]*\.(_[a-zA-Z]|experimental|runtime)"), []
    for file in sorted(set(ROOT.glob("moe_ops/**/*.py")) - set(ROOT.glob("moe_ops/_kernels/hopper/*.py"))):
        tree = ast.parse(file.read_text())
        is_guarded = lambda node: any("guarded(" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))  # noqa: E731
        # The helper is called only by `are_unobserved`.
        tree.body = [each for each in tree.body if not is_guarded(each) and getattr(each, "name", "") != "_extra_keys"]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) and node.attr[0] in "_er" else []
            found += [(file.name, name) for name in names if private.match(name)]
    assert found == []
