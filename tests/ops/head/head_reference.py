"""The head's results in float64, written so that neither they nor autograd's gradients of them cancel."""

import torch
import torch.nn.functional as F


def logits(x, w, linear_bias=None, softcap=None, logit_scale=1.0, temperature=1.0):
    scaled = F.linear(x, w, linear_bias) * logit_scale
    return (scaled if softcap is None else softcap * torch.tanh(scaled / softcap)) / temperature


def log_probs(scores):
    """Also the log-sum-exp. The top class's gap is a constant 0, and its 1 is added by `log1p`."""
    is_top = F.one_hot(scores.argmax(-1), scores.shape[-1]).bool()
    peak = (scores * is_top).sum(-1, keepdim=True)
    gaps = torch.where(is_top, 0, scores - peak)
    log_mass = torch.where(is_top, 0, gaps.exp()).sum(-1, keepdim=True).log1p()
    return gaps - log_mass, (peak + log_mass).squeeze(-1)


def token_scores(x, w, target, ids=None, skip_ignored=False, **rule):
    scores = logits(x, w, **rule)
    logs, lse = log_probs(scores)
    counted = target != -100
    kept = counted if skip_ignored else torch.ones_like(counted)
    found = dict(
        logprob=logs.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1) * counted,
        lse=lse * kept,
        entropy=-(logs.exp() * logs).sum(-1) * kept,
        argmax=scores.argmax(-1) * kept,
        mean_logit=scores.mean(-1) * kept,
        sum_sq_probs=(2 * logs).exp().sum(-1).detach() * kept,
    )
    if ids is not None:
        found["id_logprobs"] = logs.gather(-1, ids.clamp(min=0)) * (ids >= 0) * kept.unsqueeze(-1)
    return found


def reduced(losses, count, reduction):
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" and count else 1)


def linear_cross_entropy(
    x, w, target, reduction="mean", label_smoothing=0.0, z_loss=0.0, low_memory=False, skip_ignored=False, **rule
):
    found, counted = token_scores(x, w, target, **rule), target != -100
    losses = -(1 - label_smoothing) * found["logprob"] + z_loss * found["lse"] ** 2
    losses = losses + label_smoothing * (found["lse"] - found["mean_logit"])
    return reduced(losses * counted, counted.sum(), reduction)


def linear_divergence(
    x, w, teacher_x, teacher_w, beta=0.0, temperature=1.0, mask=None, reduction="mean", teacher_bias=None,
    teacher_softcap=None, teacher_logit_scale=1.0, **rule,
):  # fmt: skip
    log_q, _ = log_probs(logits(x, w, temperature=temperature, **rule))
    theirs = logits(teacher_x, teacher_w, teacher_bias, teacher_softcap, teacher_logit_scale, temperature)
    log_p, _ = log_probs(theirs.detach())

    def kl(one, other):
        return (one.exp() * (one - other)).sum(-1)

    if beta in (0, 1):
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        near_one = (log_p > -0.1) & (log_q > -0.1)
        shortfall = torch.where(near_one, beta * log_p.expm1() + (1 - beta) * log_q.expm1(), 0)
        log_m = torch.where(near_one, shortfall.log1p(), (beta * log_p.exp() + (1 - beta) * log_q.exp()).log())
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    counted = torch.ones_like(losses) if mask is None else mask.bool()
    return reduced(losses * counted, counted.sum(), reduction)
