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

        from lowerings import report
        from lowerings.passes.stock import rewrite_stock_code

        self.before = listing(module) if not list(module.children()) else ""
        with report.listening() as events:
            if self.stock:
                rewrite_stock_code(module)
            module = _recursive_pre_grad_passes(module, inputs)
        self.after = listing(module) if not list(module.children()) else ""
        self.rewrites += events.rewrites
        self.declined += events.declined
        assert self.may_fail or not any("a pass failed" in reason for reason in events.declined), events.declined
        return module

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    @property
    def change(self):
        return f"{self.before}\n-- becomes --\n{self.after}"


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
