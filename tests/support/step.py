"""A training step through every op, for the tests of whole steps on a GPU. Run as a module, it prints a digest."""

import hashlib

import torch

import moe_ops

from .samples import by_mask, fused

k, E, H, I, V = 8, 16, 128, 64, 1000


def parameters(device):
    """The four of the expert layer, then the head's weight and bias."""
    generator = torch.Generator().manual_seed(0)
    shapes = (E, 2 * I, H), (E, H, I), (E, 2 * I), (E, H), (V, H), (V,)
    return [(torch.randn(shape, generator=generator) * H**-0.5).to(device, torch.bfloat16) for shape in shapes]


def batch(tokens, device, seed=0):
    """`x`, `probs`, `expert_ids` and labels. Some slots are dropped, and some labels ignored."""
    generator = torch.Generator().manual_seed(seed)
    x, probs = torch.randn(tokens, H, generator=generator).bfloat16(), torch.rand(tokens, k, generator=generator) / k
    ids = torch.randint(-1, E, (tokens, k), generator=generator)
    labels = torch.randint(V, (tokens,), generator=generator)
    labels[::4] = -100
    return [tensor.to(device) for tensor in (x, probs, ids, labels)]


def forward(x, probs, ids, labels, *weights):
    *layer, head, bias = weights
    hidden = x + fused(x, ids, probs, *layer) + by_mask(x, ids, probs, *layer)
    hidden = hidden + fused(x, ids, probs, *layer, fp8="block")
    sizes = moe_ops.route(ids, E).counts // k
    hidden = hidden + moe_ops.sort_chunks(hidden, sizes, torch.arange(E, device=x.device).flip(0))
    stats = moe_ops.token_logprobs(hidden, head, labels)
    return moe_ops.linear_cross_entropy(hidden, head, labels, linear_bias=bias), stats.logprob, stats.entropy, hidden


def step(function, inputs, weights):
    """The results and every gradient of `function`, which is `forward` or its compiled form. No graph outlives it."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in (*inputs, *weights)]
    loss, logprob, entropy, _ = results = function(*leaves)
    gradients = torch.autograd.grad(
        loss + logprob.mean() + entropy.mean(), [leaf for leaf in leaves if leaf.requires_grad]
    )
    return [tensor.detach() for tensor in (*results, *gradients)]


def digest(tensors):
    data = (tensor.cpu().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()


if __name__ == "__main__":
    print(digest(step(forward, batch(1024, "cuda"), parameters("cuda"))))
