"""The grouped products and their one main loop."""
