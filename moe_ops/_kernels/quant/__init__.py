"""Quantisation, and the products of quantised operands."""
