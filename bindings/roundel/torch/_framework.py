"""PyTorch tensors as the collectives see them."""

from roundel import _core
from roundel._calls import Framework
from roundel._process_sets import ProcessSet, group_rank_in, members_of

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "roundel.torch needs PyTorch 2.1 or newer: pip install torch", name="torch"
    ) from None

if not hasattr(torch.Tensor, "register_post_accumulate_grad_hook"):
    raise ImportError(f"roundel.torch needs PyTorch 2.1 or newer, but this is {torch.__version__}")

from roundel._compat.torch import from_dlpack_capsule

_Tensor = torch.Tensor
_STRIDED = torch.strided
# Old releases refuse to export bool through DLPack.
_SENDS_BOOL_AS_BYTES = not hasattr(_Tensor, "__dlpack_c_exchange_api__")


def _refusal(tensor: object) -> Exception:
    if not isinstance(tensor, _Tensor):
        return TypeError(
            f"expected a torch.Tensor, but got {type(tensor).__name__}. Convert it with "
            "torch.as_tensor(), or use average_metric() to average plain numbers"
        )
    if tensor.layout is not _STRIDED:
        return ValueError(
            f"this call needs a dense tensor, but got a {tensor.layout} one. Call to_dense() on it "
            "first, or use sparse_allreduce_async()"
        )
    return ValueError("cannot change a conjugate view in place; call resolve_conj() on it first")


class _Torch:
    """The Framework for PyTorch's tensors."""

    def readable(self, tensor: torch.Tensor, outlives_call: bool) -> object:
        if not isinstance(tensor, _Tensor):
            raise _refusal(tensor)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        elif tensor.layout is _STRIDED and not (outlives_call or _SENDS_BOOL_AS_BYTES):
            return tensor
        return self.writable(tensor, outlives_call)

    def writable(self, tensor: torch.Tensor, outlives_call: bool) -> object:
        if (
            not isinstance(tensor, _Tensor)
            or tensor.layout is not _STRIDED
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            raise _refusal(tensor)
        if _SENDS_BOOL_AS_BYTES and tensor.dtype is torch.bool:
            return tensor.view(torch.uint8), "bool"
        if not outlives_call:
            return tensor
        # Both forms keep the memory alive, even if the program reassigns `tensor.data`.
        return [tensor, tensor.untyped_storage()] if type(tensor) is _Tensor else tensor.detach()

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, _Tensor):
            raise _refusal(tensor)
        return torch.empty_like(tensor)

    def empty_share(self, tensor: torch.Tensor, process_set: ProcessSet) -> torch.Tensor | None:
        if not (tensor.is_cuda and tensor.ndim):  # the runtime refuses one that has no rows
            return None
        rows, left_over = divmod(len(tensor), len(members_of(process_set)))
        return tensor.new_empty(
            (rows + (group_rank_in(process_set) < left_over), *tensor.shape[1:])
        )

    def adopt(self, work: _core.Work, like: torch.Tensor) -> torch.Tensor:
        if work.is_on_gpu():
            rows = torch.empty(work.result_shape(), dtype=like.dtype, device=like.device)
            work.move_gpu_result_to(self.writable(rows, False))
            return rows
        if _SENDS_BOOL_AS_BYTES and like.dtype is torch.bool:
            return from_dlpack_capsule(work.host_result_as_dlpack(True)).view(torch.bool)
        return from_dlpack_capsule(work.host_result_as_dlpack(False))

    def int32_vector(self, values: list[int], beside: object) -> torch.Tensor:
        device = beside.device if isinstance(beside, _Tensor) else "cpu"
        return torch.tensor(values, dtype=torch.int32, device=device)


FRAMEWORK: Framework[torch.Tensor] = _Torch()
