"""The parts of the collectives' gradients that PyTorch and TensorFlow share.

roundel.* gives the derivative of the sum of the ranks' losses. horovod.* gives 1/N of that for
allgather and broadcast and N times it for reducescatter, since Horovod's programs are tuned to it.
"""

from roundel._basics import Average, Sum


def check_differentiable(kind: str, op: int, remedy: str) -> None:
    if op not in (Average, Sum):
        raise NotImplementedError(
            f"{kind} has a gradient for Average and Sum only. To treat its result as a constant, "
            f"{remedy}. To differentiate it, allgather() the tensors and reduce them yourself"
        )


def op_for_copies(follows_horovod: bool) -> int:
    """How to combine the gradients of the copies that an allgather or a broadcast has made."""
    return Average if follows_horovod else Sum


def reducescatter_factor(op: int, size: int, follows_horovod: bool) -> float:
    """What a reducescatter's gradient is multiplied by, besides its scale factors."""
    return (size if follows_horovod else 1) / (size if op == Average else 1)
