"""The copy of an object's state that a TorchState goes back to."""

import copy
import tempfile
import weakref
import zipfile
from typing import Any

import torch

from roundel import _core
from roundel._recovery import records
from roundel.torch._optimizer import wrapped_optimizers
from roundel.torch._recovery import gradients
from roundel.torch._recovery.dtensors import is_dtensor
from roundel.torch._recovery.objects import expect_state, optimizers_in, own_state_dict
from roundel.torch._recovery.outlines import Packer, Unpacker, has
from roundel.torch._sharding.shards import shards_of


class Copy:
    """One rank's state of an object, with an optimizer's gradients that no step has used.

    A job that shards its optimizer is short of memory, so there the tensors go to a temporary file.
    """

    def __init__(self, value: Any) -> None:
        shards, self._archive = shards_of(value), None
        self._owners = None if shards is None else shards.owners()
        pending = {key: gradients.describe(one) for key, one in optimizers_in(value).items()}
        contents = own_state_dict(value), pending
        # Spilling DTensors would gather them, and the ranks need not agree on whether to spill.
        if any(map(shards_of, wrapped_optimizers())) and not has(contents, is_dtensor):
            packer = Packer(is_local=True)
            contents = packer.outline_of(contents, "")
            self._archive = self._spill(packer.sources)
        self._state, self._gradients = copy.deepcopy(contents)

    def put_back(self, value: Any) -> None:
        is_model = isinstance(value, torch.nn.Module)
        # An optimizer may keep the tensors that it is given, and would then change the copy.
        state = self._state if is_model else copy.deepcopy(self._state)
        optimizers = optimizers_in(value)
        for optimizer in optimizers.values():
            gradients.clear(optimizer)
        if self._archive is None:
            value.load_state_dict(state)
        else:
            unpacker = Unpacker()
            load = expect_state(value, state, unpacker, self._owners)
            self._deliver(unpacker)
            load()
        for key in filter(self._gradients.__contains__, optimizers):
            unpacker, saved = Unpacker(), [copy.deepcopy(self._gradients[key])]
            resume = gradients.expect(
                optimizers[key], saved, _core.placement().size, unpacker, set()
            )
            self._deliver(unpacker)
            resume()

    def _spill(self, sources: records.Sources) -> zipfile.ZipFile:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as this object
        weakref.finalize(self, file.close)
        try:
            with zipfile.ZipFile(file, "w") as archive:
                records.write(archive, records.stream_of(sources))
        except OSError as error:
            raise OSError(
                error.errno,
                "with shard=True a TorchState keeps its copy of the state in "
                f"{tempfile.gettempdir()}, but cannot write there: {error.strerror}. Set TMPDIR to "
                "another folder",
            ) from None
        return zipfile.ZipFile(file)

    def _deliver(self, unpacker: Unpacker) -> None:
        if self._archive is not None:
            sources = records.sources_in(self._archive)
            wanted = {record: one for record, one in sources.items() if record in unpacker.sinks}
            records.pour(records.stream_of(wanted), unpacker.sinks)
