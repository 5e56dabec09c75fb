"""`record_routing` and `replay_routing`."""
