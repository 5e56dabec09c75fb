"""Independent definitions of the ops, in ordinary differentiable PyTorch. Tests feed them float64."""

import torch
import torch.nn.functional as F


def route(ids, num_experts, align=1, capacity=None, limit=None):
    """Lists of `row_of_slot` (flat), the rows in use, `offsets` and `counts`."""
    flat = ids.flatten().tolist()
    members = [[] for _ in range(num_experts)]
    for slot, expert in enumerate(flat):
        if 0 <= expert < num_experts:
            members[expert].append(slot)
    row_of_slot, slot_of_row, offsets = [-1] * len(flat), [], []
    for slots in members:
        kept = slots[:capacity][:limit]
        limit = None if limit is None else limit - len(kept)
        for slot in kept:
            row_of_slot[slot] = len(slot_of_row)
            slot_of_row.append(slot)
        slot_of_row += [-1] * (-len(kept) % align)
        offsets.append(len(slot_of_row))
    return row_of_slot, slot_of_row, offsets, [len(slots) for slots in members]


def _lookup(table, index):
    """Rows of `table`, and zeros for -1."""
    return torch.cat([table, table.new_zeros(1, *table.shape[1:])])[index.long()]


def permute(x, row_of_slot, slot_of_row):
    return _lookup(x.repeat_interleave(row_of_slot.shape[1], 0), slot_of_row)


def permute_probs(probs, row_of_slot, slot_of_row):
    return _lookup(probs.flatten(), slot_of_row)


def unpermute(rows, row_of_slot, slot_of_row, probs=None):
    parts = _lookup(rows, row_of_slot)
    return (parts if probs is None else parts * probs.unsqueeze(2)).sum(1)


def sort_chunks(rows, sizes, order):
    *chunks, rest = rows.split([*sizes.tolist(), len(rows) - int(sizes.sum())])
    return torch.cat([*(chunks[index] for index in order.tolist()), torch.zeros_like(rest)])


def grouped_mm(x, w, offsets, bias=None, out_dtype=None, fp8=None):
    *groups, tail = x.tensor_split(offsets.tolist())
    parts = [rows @ w[expert] + (0 if bias is None else bias[expert]) for expert, rows in enumerate(groups)]
    return torch.cat([*parts, x.new_zeros(len(tail), w.shape[2])])


def activate(hidden, activation, alpha=1.702, limit=7.0):
    if callable(activation):
        return activation(hidden)
    if activation in ("swiglu_oss", "swiglu_oss_halves"):
        gate, up = (hidden[:, 0::2], hidden[:, 1::2]) if activation == "swiglu_oss" else hidden.tensor_split(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(alpha * gate) * (up + 1)
    if activation in ("relu2", "gelu", "silu", "relu"):
        return F.relu(hidden) ** 2 if activation == "relu2" else getattr(F, activation)(hidden)
    gate, up = hidden.tensor_split(2, 1)
    if activation == "swiglu_clamp_before":
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    if activation == "swiglu_clamp_after":
        return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if activation == "swiglu_softcap":
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * limit * torch.tanh(up / limit)
    if activation == "geglu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    return {"swiglu": F.silu, "geglu": F.gelu, "reglu": F.relu}[activation](gate) * up


def experts(
    x,
    ids,
    probs,
    w_up,
    w_down,
    activation="swiglu",
    up_bias=None,
    down_bias=None,
    fp8=None,
    capacity=None,
    alpha=1.702,
    limit=7.0,
    w_gate=None,
):
    w_up = w_up if w_gate is None else torch.cat([w_gate, w_up], 1)
    out = x.new_zeros(len(x), w_down.shape[1])
    for expert in range(len(w_up)):
        tokens, choices = (ids == expert).nonzero()[:capacity].unbind(1)
        hidden = F.linear(x[tokens], w_up[expert], None if up_bias is None else up_bias[expert])
        activated = activate(hidden, activation, alpha, limit)
        rows = F.linear(activated, w_down[expert], None if down_bias is None else down_bias[expert])
        out = out.index_add(0, tokens, rows * probs[tokens, choices].unsqueeze(1))
    return out


def grouped_mlp(x, w_up, w_down, offsets, **options):
    ids = torch.searchsorted(offsets.long(), torch.arange(len(x), device=x.device), right=True).unsqueeze(1)
    return experts(x, ids, x.new_ones(len(x), 1), w_up, w_down, **options)


def logits(input, linear_weight, linear_bias=None, softcap=None, logit_scale=1.0):
    scaled = F.linear(input, linear_weight, linear_bias) * logit_scale
    return scaled if softcap is None else softcap * torch.tanh(scaled / softcap)


def linear_cross_entropy(
    input, linear_weight, target, linear_bias=None, weight=None, reduction="mean", ignore_index=-100,
    label_smoothing=0.0, softcap=None, logit_scale=1.0, z_loss=0.0, low_memory=False,
):  # fmt: skip
    scores = logits(input, linear_weight, linear_bias, softcap, logit_scale).reshape(-1, len(linear_weight))
    labels = target.flatten().long()
    counted = labels != ignore_index
    losses = F.cross_entropy(
        scores, labels, weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    losses = losses + z_loss * scores.logsumexp(1) ** 2 * counted
    if reduction == "none":
        return losses.view(target.shape)
    count = counted.sum() if weight is None else weight[labels[counted]].sum()
    return losses.sum() / count if reduction == "mean" and count else losses.sum()


def token_logprobs(input, linear_weight, target, linear_bias=None, ignore_index=-100, softcap=None, logit_scale=1.0):
    scores = logits(input, linear_weight, linear_bias, softcap, logit_scale)
    log_probs, counted = scores.log_softmax(-1), target != ignore_index
    picked = log_probs.gather(-1, (target.long() * counted).unsqueeze(-1)).squeeze(-1)
    return picked * counted, scores.logsumexp(-1), -(log_probs.exp() * log_probs).sum(-1), scores.argmax(-1)
