"""Roundel as a back end of torch.distributed."""

import torch


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.rendezvous import register_rendezvous_handler

    from roundel.torch._distributed import rendezvous

    register_rendezvous_handler("roundel", rendezvous.handle_rendezvous)
    torch.distributed.Backend.register_backend(
        "roundel", rendezvous.make_process_group, extended_api=True, devices=["cpu", "cuda"]
    )
