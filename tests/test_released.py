"""Whatever worked with a release still works: its calls, its op schemas, and all that it saved.

`tests/fixtures` holds what the release of format version 1 made, and `tests/fixtures/format2` what the next one did.
Their data is never edited, and an addition needs no change to it.
"""

import importlib
import inspect
import lzma
import pkgutil
from io import BytesIO
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves, tree_map_only

from .fixtures.exported.make import PROGRAMS, head_arguments
from .support import reference
from .support.compare import TOLERANCE, assert_matches, assert_near, trained
from .support.fp8 import LAYER, ONE_PRODUCT
from .support.gloo import group_of_one
from .support.paths import running_on

FIXTURES = Path(__file__).parent / "fixtures"
# The one default that was changed on purpose, as the changelog says.
CHANGED = "use_fast_accum=True", "use_fast_accum=False"
SIGNATURES, SCHEMAS = (
    sorted({line for file in FIXTURES.rglob(name) for line in file.read_text().replace(*CHANGED).splitlines()})
    for name in ("signatures.txt", "schemas.txt")
)
STORED = torch.load(BytesIO(lzma.decompress((FIXTURES / "format2" / "stored.pt.xz").read_bytes())), weights_only=True)
Parameter = inspect.Parameter


def name_in(line):
    return line[: line.index("(")]


def parameters_in(line):
    namespace = {"torch": torch}
    exec(f"def function{line[line.index('(') :]}: pass", namespace)
    return list(inspect.signature(namespace["function"]).parameters.values())


def broken_calls(released, current):
    """How a call that the `released` parameters took would fail, or mean something else, with the `current` ones."""
    by_name = {each.name: each for each in current}
    for place, old in enumerate(released):
        new = by_name.pop(old.name, None)
        if new is None:
            yield f"{old.name} is gone"
            continue
        by_place = old.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
        if by_place and current.index(new) != place:
            yield f"{old.name} has moved"
        if new.kind != old.kind and (old.kind, new.kind) != (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} is passed differently"
        if old.default is not Parameter.empty and repr(new.default) != repr(old.default):
            yield f"{old.name} has another default"
    for new in by_name.values():
        if new.default is Parameter.empty and new.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{new.name} is new and has no default"


@pytest.mark.parametrize("line", SIGNATURES, ids=name_in)
def test_a_signature_takes_the_same_calls(line):
    owner, _, name = name_in(line).rpartition(".")
    owner, value = pkgutil.resolve_name(owner), pkgutil.resolve_name(name_in(line))
    assert inspect.isclass(owner) or name in owner.__all__
    released = parameters_in(line)
    current = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    assert list(broken_calls(released, current)) == []
    if inspect.isclass(value) and issubclass(value, tuple):  # callers unpack it
        assert list(value._fields) == [each.name for each in released]


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ("(a, b=1, d=0, *, e=0, c=2)", []),
        ("(a, b=1, c=2)", []),
        ("(a, *, c=2)", ["b is gone"]),
        ("(a, d=0, b=1, *, c=2)", ["b has moved"]),
        ("(a, *, b=1, c=2)", ["b is passed differently"]),
        ("(a, b=True, *, c)", ["b has another default", "c has another default"]),
        ("(a, b=1, *, c=2, d)", ["d is new and has no default"]),
    ],
)
def test_a_broken_signature_is_seen(current, broken):
    assert list(broken_calls(parameters_in("(a, b=1, *, c=2)"), parameters_in(current))) == broken


def extends(released, current):
    """Whether `current` takes every call that the schema `released` took, and begins with its results."""
    old, new = map(torch._C.parse_schema, (released, current))

    def takes(ours, theirs):
        same = (ours.name, ours.kwarg_only, ours.default_value) == (
            theirs.name,
            theirs.kwarg_only,
            theirs.default_value,
        )
        return same and str(ours.real_type) in (str(theirs.real_type), f"Optional[{theirs.real_type}]")

    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    # A stored program picks the members of a tuple by their places, so a tuple may grow.
    results = new.returns[: len(old.returns)] if len(old.returns) > 1 else new.returns
    return (
        len(kept) == len(old.arguments)
        and all(map(takes, kept, old.arguments))
        and all(each.has_default_value() for each in added)
        and (new.is_mutable, [str(each.type) for each in results])
        == (old.is_mutable, [str(e.type) for e in old.returns])
    )


@pytest.mark.parametrize("line", SCHEMAS, ids=name_in)
def test_a_schema_stands(line):
    """Inner ops count too, because exported programs hold them."""
    importlib.import_module("moe_ops.parallel")
    name = name_in(line).removeprefix("moe::")
    current = str(getattr(torch.ops.moe, name).default._schema)
    assert extends(line, current), current


@pytest.mark.parametrize(
    ("current", "fits"),
    [
        ("f(Tensor x, int n=1, float? t=None) -> Tensor", True),
        ("f(Tensor x, int n=1, *, float t) -> Tensor", False),
        ("f(Tensor x, int n=10) -> Tensor", False),
        ("f(Tensor x, int n=1) -> (Tensor, Tensor)", False),
    ],
)
def test_a_broken_schema_is_seen(current, fits):
    assert extends("f(Tensor x, int n=1) -> Tensor", current) == fits


def moved(tensors, device):
    return tree_map_only(
        torch.Tensor, lambda each: each.detach().to(device).requires_grad_(each.requires_grad), tensors
    )


def module_of(program, device):
    return (program if device == "cpu" else move_to_device_pass(program, torch.empty(0, device=device).device)).module()


@pytest.mark.parametrize("form", ["", "-decomposed"], ids=["public", "decomposed"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_trains(path, name, form):
    function, make_arguments = PROGRAMS[name]
    program = torch.export.load(FIXTURES / "exported" / "0.1.0" / f"{name}{form}.pt2")
    ops = [node.target.name() for node in program.graph.nodes if getattr(node.target, "namespace", "") == "moe"]
    assert {op.startswith("moe::_") for op in ops} == {bool(form)}
    arguments = moved(make_arguments(), path.device)
    tolerance = {"fp8_layer": LAYER, "fp8_product": ONE_PRODUCT}.get(name, TOLERANCE[torch.bfloat16])
    module = module_of(program, path.device)
    assert_matches(module, lambda *given: function(reference, *given), arguments, tolerance=tolerance)
    is_head = make_arguments is head_arguments
    is_fused = name == "fp8_layer" and not form
    path.assert_ran("logit_stats" if is_head else "scaled_wgrad" if "fp8" in name and not is_fused else "wgrad")


def opened(stored):
    return BytesIO(stored.numpy().tobytes())


def assert_as_released(name, case, call, inputs, parameters):
    """fp8's bound is below its own error in a layer, so a program that ran without fp8 fails."""
    tolerance = ONE_PRODUCT if "fp8_" in name else TOLERANCE[torch.bfloat16 if "bf16" in name else torch.float32]
    outputs = [each for each in tree_leaves(call(inputs)) if each is not None]
    for place, pair in enumerate(zip(outputs, case["outputs"], strict=True)):
        assert_near(*pair, tolerance, f"output {place}")
    if torch.is_grad_enabled() and case["gradients"]:
        total = sum((outputs[place] * each.to(outputs[place].device)).sum() for place, each in case["upstream"].items())
        gradients = torch.autograd.grad(total, trained(inputs) + [each for _, each in sorted(parameters)])
        for place, pair in enumerate(zip(gradients, case["gradients"], strict=True)):
            assert_near(*pair, tolerance, f"gradient {place}")


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with group_of_one(tmp_path_factory.mktemp("group") / "store"):
        yield


def check_program(path, request, name, form):
    if name.startswith("parallel"):
        request.getfixturevalue("group")
    case = STORED["programs"][name]
    program = torch.export.load(opened(case["files"][form]))
    (inputs,), _ = moved(program.example_inputs, path.device)
    module = module_of(program, path.device)
    with torch.set_grad_enabled(form.startswith("training")):
        assert_as_released(name, case, path(module), inputs, module.named_parameters())


@pytest.mark.parametrize("name", STORED["programs"])
def test_a_stored_program_gives_its_values(plain, request, name):
    for form in STORED["programs"][name]["files"]:
        check_program(plain, request, name, form)


@pytest.mark.one_version
@pytest.mark.parametrize("name", STORED["programs"])
def test_a_decomposed_program_runs_on_the_kernels(kernels, request, name):
    check_program(kernels, request, name, "training-decomposed")


@pytest.mark.parametrize("name", ["layer_lora_master_bf16", "mlp_gate", "layer_nvfp4_lora_clamp", "few_nvfp4_lora"])
def test_a_decomposed_program_compiles(request, name):
    with running_on("compiled") as path:
        check_program(path, request, name, "training-decomposed")


@pytest.mark.parametrize("name", ["layer_lora_master_bf16", "layer_biases"])
def test_a_stored_program_can_be_saved_again(plain, name):
    case, again = STORED["programs"][name], BytesIO()
    torch.export.save(torch.export.load(opened(case["files"]["training-decomposed"])), again)
    again.seek(0)
    program = torch.export.load(again)
    (inputs,), module = program.example_inputs[0], program.module()
    assert_as_released(name, case, module, moved(inputs, "cpu"), module.named_parameters())


@pytest.mark.parametrize("stored", ["module", "state_dict"])
@pytest.mark.parametrize("name", STORED["modules"])
def test_a_stored_module_gives_its_values(plain, name, stored):
    case = STORED["modules"][name]
    module, arguments, state, inputs = (
        torch.load(opened(case[part]), weights_only=part in ("state_dict", "inputs"))
        for part in ("module", "arguments", "state_dict", "inputs")
    )
    if stored == "state_dict":
        module = type(module)(**arguments)
        module.load_state_dict(state, strict=True)
    assert_as_released(name, case, lambda given: module(**given), inputs, module.named_parameters())
