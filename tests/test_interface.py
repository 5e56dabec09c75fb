"""The direction of imports."""

import ast
import functools
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A module may import from its own layer and from those before it. Modules not named here come before all.
LAYERS = [
    ("moe_ops._runtime",),
    ("moe_ops._formats",),
    ("moe_ops._values",),
    ("moe_ops._kernels", "moe_ops._plain"),
    ("moe_ops._ops",),
    ("moe_ops._functions", "moe_ops._explain", "moe_ops._stored"),
    ("moe_ops.nn",),
    ("moe_ops.parallel", "moe_ops.integrations"),
    ("moe_ops.__main__",),
]
FAMILIES = {"gemm", "head", "layer", "quant", "routing"}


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
    highest = {module: 5 if within(module, ["lowerings"]) else layer_of(module) for module, _ in ours}
    assert ("moe_ops._functions", "moe_ops._ops") in ours
    assert [(module, name) for module, name in ours if layer_of(name) > highest[module]] == []


def exists(module):
    path = ROOT.joinpath(*module.split("."))
    return path.with_suffix(".py").is_file() or path.is_dir()


def test_no_imports_run_in_a_circle():
    """Among the members of any one package. A folder counts as all that it holds."""
    graph = {}
    for module, name in imports():
        ours, theirs = module.split("."), (name if exists(name) else name.rpartition(".")[0]).split(".")
        shared = sum(ours[: size + 1] == theirs[: size + 1] for size in range(min(len(ours), len(theirs))))
        if 0 < shared < min(len(ours), len(theirs)) and theirs[1] != "_lowerings":
            graph.setdefault(".".join(ours[: shared + 1]), set()).add(".".join(theirs[: shared + 1]))
    assert "moe_ops._kernels.gemm" in graph["moe_ops._kernels.hopper"]
    assert "moe_ops._plain" not in graph["moe_ops._kernels"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("folder", ["moe_ops/_ops", "moe_ops/_kernels", "tests/ops"])
def test_the_folders_show_the_families(folder):
    assert {each.parent.name for each in ROOT.glob(f"{folder}/*/__init__.py")} >= FAMILIES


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
