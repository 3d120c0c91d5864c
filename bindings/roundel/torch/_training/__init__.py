"""The implementation of DistributedOptimizer."""
