"""Check the shapes of one DeepSeek-V3 expert layer and its loss, at full size, with no memory and no GPU.

Every output's shape follows from the inputs' shapes, so fake tensors go through both passes.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import moe_ops

# Tokens, experts per token, experts, hidden, intermediate, vocabulary.
T, k, E, H, I, V = 16384, 8, 256, 7168, 2048, 129280


def show(name: str, tensor: torch.Tensor) -> None:
    size = tensor.numel() * tensor.element_size() / 2**20
    print(f"{name:<14}{list(tensor.shape)!s:<20}{tensor.dtype!s:<16}{size:>10,.1f} MiB")


with FakeTensorMode():
    x = torch.empty(T, H, dtype=torch.bfloat16, requires_grad=True)
    w_up = torch.empty(E, 2 * I, H, requires_grad=True)  # fp32 master weights: the activations decide the dtype
    w_down = torch.empty(E, H, I, requires_grad=True)
    head = torch.empty(V, H, requires_grad=True)
    probs, expert_ids = torch.empty(T, E).topk(k)

    routing = moe_ops.route(expert_ids, E, align=128)
    show("offsets", routing.offsets)
    show("padded rows", moe_ops.permute(x, routing))

    y = moe_ops.experts(x, expert_ids, probs, w_up, w_down)
    loss = moe_ops.linear_cross_entropy(y, head, torch.empty(T, dtype=torch.int64))
    loss.backward()
    show("output", y)
    show("loss", loss)
    for name, leaf in {"x": x, "w_up": w_up, "w_down": w_down, "head": head}.items():
        show(f"{name}.grad", leaf.grad)

    # A wrong shape raises here what it would raise on the GPU.
    try:
        moe_ops.experts(x, expert_ids, probs, w_up.mT, w_down)
    except ValueError as error:
        print(error)
