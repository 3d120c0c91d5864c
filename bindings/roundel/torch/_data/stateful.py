"""Loaders with a `state_dict()` of their own, such as torchdata's StatefulDataLoader.

Such a loader can ask its data set for a state, in the workers too, which spares reading a stream
again. Position sees to the rest, as for any other loader.
"""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from roundel._compat.torch import has_worker_ended
from roundel.torch._data.samplers import is_from, is_stateful, plain_class_of


def keeps_place(loader: DataLoader[Any]) -> bool:
    """Whether the loader can restore its data set's position without reading it again.

    Hugging Face's streams cannot, because their state leaves out the shuffle buffer.
    """
    dataset = loader.dataset
    is_torchdatas = is_from("torchdata", plain_class_of(loader))
    return is_torchdatas and is_stateful(dataset) and not is_from("datasets", type(dataset))


def saves_itself(loader: DataLoader[Any]) -> bool:
    """Whether a Checkpoint is to take the loader's own `state_dict()`, and not follow it."""
    return is_stateful(loader) and (keeps_place(loader) or not is_from("torchdata", type(loader)))


def own_state(loader: DataLoader[Any]) -> Any:
    return plain_class_of(loader).state_dict(loader)


def state_between_passes(loader: DataLoader[Any]) -> dict[str, Any]:
    if not keeps_place(loader) or loader.num_workers:
        return {}
    return {"dataset": loader.dataset.state_dict()}  # type: ignore[attr-defined]


def state_within_pass(loader: DataLoader[Any], at_start: Any) -> dict[str, Any]:
    """`at_start` is the loader's own state as the pass began, if it has workers."""
    if not keeps_place(loader) or not isinstance(loader.dataset, IterableDataset):
        return state_between_passes(loader)
    state = own_state(loader)
    if has_worker_ended(state):  # torchdata would start that one's stream again
        return {"loader": at_start, "at_start": at_start, "skips": True}
    return {"loader": state, "at_start": at_start, "skips": False}


def load(loader: DataLoader[Any], state: dict[str, Any]) -> None:
    if "loader" in state:
        plain_class_of(loader).load_state_dict(loader, state["loader"])
    if "dataset" in state:
        loader.dataset.load_state_dict(state["dataset"])  # type: ignore[attr-defined]


def forget(loader: DataLoader[Any]) -> None:
    """Drops a state that has been loaded, for the next pass to start from the beginning."""
    if keeps_place(loader):
        plain_class_of(loader).load_state_dict(loader, {})
