"""Losses, the balancer, the step, the loop, checkpoints and logs."""
