from roundel.torch import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
