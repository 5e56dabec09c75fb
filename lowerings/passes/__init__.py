"""Graph passes. Each is a function of the last node of its pattern, and does nothing if the rest is not there."""
