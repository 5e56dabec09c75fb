"""A linear head's logits, reduced in the epilogue of their product."""
