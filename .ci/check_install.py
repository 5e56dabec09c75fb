"""Trains a small model with an installed copy of the package. Run it outside the checkout, with `python -I`."""

import importlib.util
import sys
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

T, k, E, H, I, V = 32, 2, 4, 16, 24, 10


def loss_of(x: Tensor, labels: Tensor, router: Tensor, w_up: Tensor, w_down: Tensor, head: Tensor) -> Tensor:
    probs, ids = (x @ router).softmax(-1).topk(k)
    return moe_ops.linear_cross_entropy(x + moe_ops.experts(x, ids, probs, w_up, w_down), head, labels)


def train(function: Callable[..., Tensor]) -> Tensor:
    torch.manual_seed(0)
    x, labels = torch.randn(T, H), torch.randint(V, (T,))
    weights = [(0.2 * torch.randn(shape)).requires_grad_() for shape in ((H, E), (E, 2 * I, H), (E, H, I), (V, H))]
    optimizer = torch.optim.SGD(weights, lr=0.5)
    losses = []
    for _ in range(20):
        loss = function(x, labels, *weights)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


warnings.filterwarnings("error", "moe_ops cannot attach")
# The entry point alone must make the backend's name known.
assert "moe_ops" not in sys.modules
with_backend = torch.compile(loss_of, backend="moe", fullgraph=True)

import moe_ops  # noqa: E402

package = Path(moe_ops.__file__).parent
assert package.parent == Path(sysconfig.get_path("purelib")), f"{package} is not an installed copy"
assert (package / "py.typed").exists()
assert importlib.util.find_spec("lowerings") is None, "the wheel takes a name that belongs to the user"

expected = train(loss_of)
assert expected[-1] < 0.7 * expected[0], expected
for name, function in {"backend='moe'": with_backend, "torch.compile": torch.compile(loss_of, fullgraph=True)}.items():
    torch.compiler.reset()
    losses = train(function)
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
    print(f"{name}: the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, as in eager")
