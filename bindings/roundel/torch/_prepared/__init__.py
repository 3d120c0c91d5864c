"""What prepare() adds to DistributedOptimizer: later optimizers, and checks of what it missed."""
