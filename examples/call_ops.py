"""Build an expert layer from the separate ops, compare it with `moe_ops.experts`, and take a loss."""

import torch
import torch.nn.functional as F

import moe_ops

T, k, E, H, I, V = 64, 2, 4, 32, 48, 100  # tokens, experts per token, experts, hidden, intermediate, vocabulary
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

x = torch.randn(T, H, device=device)
w_up = (torch.randn(E, 2 * I, H, device=device) / H**0.5).requires_grad_()
w_down = (torch.randn(E, H, I, device=device) / I**0.5).requires_grad_()
probs, expert_ids = torch.randn(T, E, device=device).softmax(dim=-1).topk(k)

# Step by step: sort the tokens by expert, multiply each group by its expert's weights, and sum each token's rows.
routing = moe_ops.route(expert_ids, E)
rows = moe_ops.permute(x, routing)
gate, up = moe_ops.grouped_mm(rows, w_up.mT, routing.offsets).chunk(2, dim=-1)
rows = moe_ops.grouped_mm(F.silu(gate) * up, w_down.mT, routing.offsets)
by_steps = moe_ops.unpermute(rows, routing, probs)
print("rows per expert:", routing.counts.tolist())

# The same layer as one op, which keeps less for the backward pass.
y = moe_ops.experts(x, expert_ids, probs, w_up, w_down)
torch.testing.assert_close(y, by_steps, rtol=1e-4, atol=1e-4)
print("experts() equals the separate ops")

# The output head and its loss, which never holds all [T, V] logits.
head = torch.randn(V, H, device=device) / H**0.5
target = torch.randint(V, (T,), device=device)
loss = moe_ops.linear_cross_entropy(y, head, target)
torch.testing.assert_close(loss, F.cross_entropy(y @ head.T, target), rtol=1e-4, atol=1e-4)
loss.backward()
print(f"loss {loss.item():.3f}; gradient of w_up {list(w_up.grad.shape)}")
