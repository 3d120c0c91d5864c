"""Roundel as a back end of torch.distributed."""

import torch

from roundel import _core


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.rendezvous import register_rendezvous_handler

    from roundel._compat.torch import around_group_creation, around_store_creation
    from roundel.torch._distributed import libraries, rendezvous, store, takeover

    around_store_creation(store.keep_on_loopback)
    register_rendezvous_handler("roundel", rendezvous.handle_rendezvous)
    torch.distributed.Backend.register_backend(
        "roundel", rendezvous.make_backend, extended_api=True, devices=["cpu", "cuda"]
    )
    if _core.launched_as():
        around_group_creation(takeover.stand_in)
        libraries.tell_accelerate_of_the_job()
