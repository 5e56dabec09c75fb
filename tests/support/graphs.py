"""Shows what the graph passes do, without generating code, and holds the handwritten layer that tests compile."""

import re

import torch
import torch.nn.functional as F

import moe_ops

from .cases import Maker


def listing(module):
    """One line for each call, with values numbered in order, so that it reads the same on every torch."""
    from lowerings.passes.nodes import name_of

    names, lines = {}, []

    def shown(argument):
        if isinstance(argument, (tuple, list)):
            return "[" + ", ".join(map(shown, argument)) + "]"
        return names[argument] if isinstance(argument, torch.fx.Node) else str(argument).removeprefix("torch.")

    for node in module.graph.nodes:
        name = name_of(node)
        if node.op == "placeholder":
            names[node] = re.sub(r"^l_|_$", "", node.name)
        elif node.op == "output":
            lines.append(f"return {shown(node.args[0])[1:-1]}")
        elif name == "mT":
            names[node] = f"{names[node.args[0]]}.mT"
        elif name == "getitem" and isinstance(node.args[1], int):
            names[node] = f"{names[node.args[0]]}[{node.args[1]}]"
        else:
            names[node] = f"v{len(lines)}"
            arguments = [*map(shown, node.args), *(f"{k}={shown(v)}" for k, v in node.kwargs.items() if v)]
            lines.append(f"{names[node]} = {name}({', '.join(arguments)})")
    return "\n".join(lines)


class Rewritten:
    """`function` after the passes from before autograd, run op by op. `stock` adds those of `backend="moe"`."""

    def __init__(self, function, *, stock=False, may_fail=False, **options):
        self.may_fail = may_fail
        self.stock, self.before, self.after, self.rewrites, self.declined = stock, "", "", [], []
        self._compiled = torch.compile(function, backend=self._backend, fullgraph=True, **options)

    def _backend(self, module, inputs):
        from torch._inductor.compile_fx import _recursive_pre_grad_passes

        from lowerings.passes.stock import rewrite_stock_code
        from moe_ops._runtime import report

        self.before = listing(module) if not list(module.children()) else ""
        with report.listening() as events:
            if self.stock:
                rewrite_stock_code(module, inputs)
            module = _recursive_pre_grad_passes(module, inputs)
        self.after = listing(module) if not list(module.children()) else ""
        self.rewrites += events.rewrites
        self.declined += events.declined
        assert self.may_fail or not any("does not take its" in reason for reason in events.declined), events.declined
        return module

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    @property
    def change(self):
        return f"{self.before}\n-- becomes --\n{self.after}"


class Partitioned:
    """`function` through Inductor as far as its forward and backward graphs, which then run op by op.

    So it saves for backward what compiled code does. `passes=False` shows what happens without ours.
    """

    def __init__(self, function, *, stock=False, passes=True, **options):
        self.stock, self.passes, self.graphs, self.rewrites, self.declined = stock, passes, 0, [], []
        self._compiled = torch.compile(function, backend=self._backend, fullgraph=True, **options)

    def _backend(self, module, inputs):
        from functorch.compile import make_boxed_func
        from torch._inductor.compile_fx import compile_fx

        from lowerings.passes.stock import rewrite_stock_code
        from moe_ops._runtime import report
        from moe_ops._runtime.compiler import install_lowerings

        self.graphs += 1
        assert install_lowerings()
        with report.listening() as events, torch._functorch.config.patch(enable_autograd_cache=False):
            if self.stock and self.passes:
                rewrite_stock_code(module, inputs)
            options = {"pattern_matcher": self.passes, "joint_graph_constant_folding": False}
            compiled = compile_fx(module, inputs, lambda graph, *a, **k: make_boxed_func(graph), options)
        self.rewrites += events.rewrites
        self.declined += events.declined
        assert not any("does not take its" in reason for reason in events.declined), events.declined
        return compiled

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)


def swiglu(hidden):
    gate, up = hidden.chunk(2, dim=-1)
    return F.silu(gate) * up


def handwritten(x, ids, probs, w_up, w_down, activation=swiglu):
    routing = moe_ops.route(ids, w_up.shape[0])
    hidden = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets)
    return moe_ops.unpermute(moe_ops.grouped_mm(activation(hidden), w_down.mT, routing.offsets), routing, probs)


def layer_inputs(device, dtype=torch.bfloat16, *, tokens=13, width=16, inner=24, gated=True, weights=None, scale=1.0):
    """The arguments of `experts`, for four experts and two choices."""
    make = Maker(dtype, device)
    w_up = make.data(4, inner * (1 + gated), width, scale=scale * width**-0.5, dtype=weights)
    w_down = make.data(4, width, inner, scale=inner**-0.5, dtype=weights)
    return make.data(tokens, width), make.ids(tokens, 2, 4), make.probs(tokens, 2), w_up, w_down
