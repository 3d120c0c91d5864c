"""What is behind DistributedOptimizer."""
