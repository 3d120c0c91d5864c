"""What prepare() adds to DistributedOptimizer: wrapping later optimizers, and safety checks."""
