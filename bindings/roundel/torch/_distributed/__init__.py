"""Roundel as a back end of torch.distributed."""

import torch


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.rendezvous import register_rendezvous_handler

    from roundel._compat.torch import around_store_creation
    from roundel.torch._distributed import rendezvous, store

    around_store_creation(store.keep_on_loopback)
    register_rendezvous_handler("roundel", rendezvous.handle_rendezvous)
    torch.distributed.Backend.register_backend(
        "roundel", rendezvous.make_process_group, extended_api=True, devices=["cpu", "cuda"]
    )
