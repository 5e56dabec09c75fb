"""Which layers' experts are on the card, which come next, and how backward gets them back."""

import contextlib
import inspect
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime import compat, devices
from .host import pinned_empty
from .link import SLOTS_PER_EXPERT, Copy, Link, link_to


class _Held(NamedTuple):
    copy: Copy
    # The versions of the host's tensors when it was made, or `None` if it has only some of the experts.
    versions: list[object] | None


class Streamer:
    """Holds at most two of a model's layers on a card: the one that runs, and the one that is on its way."""

    def __init__(self) -> None:
        # Weak, so that a copy of one module does not copy the experts of all.
        self.layers: weakref.WeakValueDictionary[int, HostLayer] = weakref.WeakValueDictionary()
        # For each device, by their places in the model, and the last used last.
        self.held: dict[torch.device, dict[int, _Held]] = {}
        # The bytes of the whole layers that it has copied.
        self.moved = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, and the copies of the layers enter themselves."""
        return Streamer, ()

    def _keep_only(self, link: Link, places: list[int]) -> dict[int, _Held]:
        held = self.held.setdefault(link.device, {})
        if dropped := held.keys() - places:
            link.wait_for_readers()  # PyTorch may have handed the same stream to other code, which allocates on it
            for place in dropped:
                del held[place]
        return held

    def _whole(self, link: Link, held: dict[int, _Held], layer: "HostLayer") -> Copy:
        versions = [compat.version_of(each) for each in layer.parts.values()]
        if layer.place not in held or held[layer.place].versions != versions:
            self._keep_only(link, [each for each in held if each != layer.place])
            held[layer.place] = _Held(link.copy(layer.sources(link.device)), versions)
            self.moved += layer.nbytes
        held[layer.place] = held.pop(layer.place)
        return held[layer.place].copy

    def take(self, layer: "HostLayer", device: torch.device, ids: Tensor | None = None) -> list[Tensor]:
        """The layer's parts on the device, for the current stream. With `ids`, other experts may be missing."""
        # Selective checkpointing expects the same ops when it repeats a layer, which may be on the card by then.
        with self._lock, compat.without_modes(), torch.inference_mode(False):
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return Link(device).copy(layer.sources(device), ids).parts  # a replay can rely on nothing that is held
            link = link_to(device)
            link.join()
            if ids is not None:
                held = self._keep_only(link, [])
                held[layer.place] = _Held(link.copy(layer.sources(device), ids), None)
                return link.receive(held[layer.place].copy)
            following = self.layers.get(layer.place + (-1 if compat.is_in_backward() else 1))
            # At either end of the model the direction turns, so the layer before is also the next.
            others = [each for each in self.held.get(device, ()) if each != layer.place]
            held = self._keep_only(link, [layer.place, *(others[-1:] if following is None else [following.place])])
            copy = self._whole(link, held, layer)
            if following is not None:
                self._whole(link, held, following)
            return link.receive(copy)

    def release(self) -> None:
        """Frees the cards' memory, once they have finished reading the host's."""
        with self._lock:
            for device in self.held:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            self.held.clear()


class _View(NamedTuple):
    """What autograd keeps in the place of a tensor on one of a layer's parts."""

    part: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


def _with_version(tensor: Tensor) -> tuple[Tensor, object]:
    return tensor.detach(), compat.version_of(tensor)


def _unchanged(kept: tuple[Tensor, object]) -> Tensor:
    """Autograd's own check, which it leaves out under hooks."""
    if compat.version_of(kept[0]) != kept[1]:
        raise RuntimeError(
            f"moe_ops: a tensor {[*kept[0].shape]} that the experts' backward needs has been modified by an inplace "
            "operation"
        )
    return kept[0]


class HostLayer:
    """The packed parts of one experts module, by their names. The experts are the first dimension of each."""

    def __init__(self, streamer: Streamer, place: int, parts: dict[str, Tensor]) -> None:
        self.streamer, self.place, self.parts = streamer, place, parts
        streamer.layers[place] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return HostLayer, (self.streamer, self.place, self.parts)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parts.values())

    def sources(self, device: torch.device) -> list[Tensor]:
        for part in self.parts.values():
            if device.type == "cuda" and not part.is_pinned():  # it has been copied, or unpickled
                part.data = pinned_empty(part.shape, part.dtype, device).copy_(part)
        return list(self.parts.values())

    def fetch(self, device: torch.device, ids: Tensor) -> dict[str, Tensor]:
        """The parts on the device, with at least the experts that `ids` name."""
        is_few = ids.numel() <= SLOTS_PER_EXPERT * len(next(iter(self.parts.values())))
        chooses = is_few and not torch.is_grad_enabled() and ids.device == device and devices.path_for(device).triton
        parts = self.streamer.take(self, device, ids.contiguous() if chooses else None)
        return dict(zip(self.parts, parts, strict=True))

    def fetched_again(self, parts: dict[str, Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Within it autograd does not keep these parts, and backward fetches them. It keeps all else as usual."""
        if not torch.is_grad_enabled():
            return contextlib.nullcontext()
        # The hooks live as long as the graph, so they must not refer to the parts.
        places = {each.data_ptr(): place for place, each in enumerate(parts.values())}
        device = next(iter(parts.values())).device
        outer_pack, outer_unpack = compat.saved_tensors_hooks() or (_with_version, _unchanged)

        def pack(tensor: Tensor) -> Any:
            place = places.get(tensor.untyped_storage().data_ptr()) if type(tensor) is Tensor else None
            if place is None:
                return outer_pack(tensor)
            return _View(place, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))

        def unpack(kept: Any) -> Tensor:
            if type(kept) is not _View:
                return outer_unpack(kept)
            return self.streamer.take(self, device)[kept.part].view(kept.dtype).as_strided(*kept.geometry)

        if inspect.isfunction(outer_pack):  # a checkpoint knows its own hooks by their attributes
            pack.__dict__ = outer_pack.__dict__
        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
