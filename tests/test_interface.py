"""What programs depend on: public signatures, op schemas, and the direction of imports.

After an intended change, `EXPECTTEST_ACCEPT=1 pytest tests/test_interface.py` rewrites the snapshots.
"""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
from pathlib import Path

import expecttest
import pytest
import torch

ROOT = Path(__file__).parents[1]
PUBLIC = [
    "",
    ".nn",
    ".parallel",
    ".integrations.liger",
    ".integrations.transformer_engine",
    ".integrations.transformers",
]


def assert_snapshot(name, lines):
    snapshot = ROOT / "tests" / "fixtures" / name
    if expecttest.ACCEPT:
        snapshot.write_text("".join(f"{line}\n" for line in lines))
    assert lines == snapshot.read_text().splitlines(), "if this is intended, run again with EXPECTTEST_ACCEPT=1"


def signature(function):
    """Without annotations, whose text depends on the release of Python."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def described(name, value):
    if callable(value):
        yield f"{name}{signature(value)}"
    if inspect.isclass(value) and not dataclasses.is_dataclass(value):
        for method, function in sorted(vars(value).items()):
            if inspect.isfunction(function) and not method.startswith("_") and method != "extra_repr":
                yield f"{name}.{method}{signature(function)}"


def test_public_signatures():
    modules = [importlib.import_module(f"moe_ops{suffix}") for suffix in PUBLIC]
    public = [(f"{module.__name__}.{name}", getattr(module, name)) for module in modules for name in module.__all__]
    assert_snapshot("signatures.txt", [line for each in public for line in described(*each)])


def test_op_schemas():
    """Inner ops count too, because exported programs hold them."""
    for suffix in PUBLIC:
        importlib.import_module(f"moe_ops{suffix}")
    names = [name.removeprefix("moe::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("moe::")]
    names.sort(key=lambda name: (name.startswith("_"), name))
    assert_snapshot("schemas.txt", [str(getattr(torch.ops.moe, name).default._schema) for name in names])


# A module may import from its own layer and from those before it. Modules not named here come before all.
LAYERS = [
    ("moe_ops._runtime",),
    ("moe_ops._kernels", "moe_ops._plain", "moe_ops._formats"),
    ("moe_ops._ops",),
    ("moe_ops._functions", "moe_ops._explain"),
    ("moe_ops.nn",),
    ("moe_ops.parallel", "moe_ops.integrations"),
    ("moe_ops.__main__",),
]


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def layer_of(name):
    return next((place for place, packages in enumerate(LAYERS) if within(name, packages)), -1)


def imports():
    """(module, imported name) for every import statement in the source, those inside functions included."""
    for file in sorted([*ROOT.glob("moe_ops/**/*.py"), *ROOT.glob("lowerings/**/*.py")]):
        *package, stem = file.relative_to(ROOT).with_suffix("").parts
        module = ".".join(package if stem == "__init__" else [*package, stem])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(package))
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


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
