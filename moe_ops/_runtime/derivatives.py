"""What every backward pass refuses."""

import torch


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("moe_ops has no second derivatives: call backward without create_graph=True")
