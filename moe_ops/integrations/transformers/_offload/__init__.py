"""Packed experts that stay in host memory, and visit the card a layer at a time."""
