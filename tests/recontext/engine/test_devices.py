"""Kernel and dtype choices by device, and the autocast check."""

import pytest
import torch

from recontext import InputError
from recontext.engine.hardware import devices
from tests.helpers import tiny_models


@pytest.mark.parametrize(("hip_version", "uses_nvidia_kernels"), [("7.1", False), (None, True)])
def test_rocm_disables_nvidia_kernels(hip_version, uses_nvidia_kernels, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    device = torch.device("cuda", 0)
    assert devices.has_flash.__wrapped__(device) is uses_nvidia_kernels
    assert devices.prefers_cudnn.__wrapped__(device) is uses_nvidia_kernels


def test_autocast_raises_input_error():
    backbone = tiny_models.get_backbone()
    document = backbone.read(tiny_models.make_item(length=200).context)
    calls = (lambda: backbone.read("A mill."), lambda: document.logits("Who?"), lambda: backbone([5, 6]))
    for call in calls:
        with torch.autocast("cpu", torch.bfloat16), pytest.raises(InputError, match=r"torch\.autocast is enabled"):
            call()
