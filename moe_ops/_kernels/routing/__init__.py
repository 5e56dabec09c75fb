"""Sorting slots by expert, moving rows, and the work lists of the grouped products."""
