"""What runs the kernels: devices, runners, plans, launching, and the guard around private interfaces."""
