"""What Dynamo runs while it traces. It stands apart because its decorator imports Dynamo."""

import torch


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced, this would be true in every compilation on torch 2.11."""
    return torch.compiler.is_exporting()
