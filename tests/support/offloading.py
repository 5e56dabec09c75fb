"""An offloaded model beside its resident twin, and the copies that it makes. Needs transformers and PEFT."""

import contextlib
import gc
import weakref
from unittest import mock

import torch

from moe_ops.integrations.transformers import load_packed
from moe_ops.integrations.transformers._offload import link

from . import KERNEL_DEVICE
from .hf_models import batch, step
from .packed_models import with_lora


def pair(folder, *, offload=True, adapted=True, **options):
    """An offloaded model and its resident twin."""
    models = [load_packed(folder, offload=each, device_map=KERNEL_DEVICE, **options) for each in (offload, False)]
    for place, model in enumerate(models if adapted else ()):
        torch.manual_seed(1)
        models[place] = with_lora(model).train()
    return models


def host_layers(model):
    return [each.host_layer for each in model.modules() if "host_layer" in vars(each)]


class Traffic:
    """The layers that were copied, whole or in part, and the most copies that were alive at once."""

    def __init__(self):
        self.whole, self.chosen, self.copies, self.most = [], [], [], 0

    def alive(self):
        return sum(any(part() is not None for part in parts) for parts in self.copies)


@contextlib.contextmanager
def traffic_of(model):
    """What a copy leaves unwritten is NaN in every format's scales. No cycle may keep a copy alive."""
    traffic, fill = Traffic(), link._fill

    def watched(targets, sources, ids):
        for layer in host_layers(model):
            if sources[0] is next(iter(layer.parts.values())):
                (traffic.whole if ids is None else traffic.chosen).append(layer.place)
                traffic.copies.append([weakref.ref(each.untyped_storage()) for each in targets])
        traffic.most = max(traffic.most, traffic.alive())
        for each in targets:
            each.view(torch.uint8).fill_(255)
        fill(targets, sources, ids)

    gc.disable()
    try:
        with mock.patch.object(link, "_fill", watched):
            yield traffic
    finally:
        gc.enable()


def assert_same_bits(ours, theirs):
    assert any(each is not None and each.any() for each in (ours.values() if isinstance(ours, dict) else ours))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def results(model, inputs, call=None):
    output, _ = step(model, inputs, call)
    return [output.loss, *(each.grad for each in model.parameters() if each.requires_grad)]


def assert_same_step(model, resident, call=None):
    inputs = batch(KERNEL_DEVICE, rows=3)
    assert_same_bits(results(model, inputs, call), results(resident, inputs))
