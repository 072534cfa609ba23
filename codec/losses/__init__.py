"""The training losses, and the balancer that weighs them."""
