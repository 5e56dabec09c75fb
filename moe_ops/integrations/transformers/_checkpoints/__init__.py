"""Loading and saving checkpoints whose experts stay packed."""
