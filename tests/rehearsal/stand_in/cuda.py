"""`torch.cuda` for a CPU that poses as one GPU. All work is done when a call returns, so nothing ever waits."""

import contextlib
import os
from types import SimpleNamespace

import torch

VERSION = "13.0"
CUDAGraph, amp = torch.cuda.CUDAGraph, torch.cuda.amp
FloatTensor, HalfTensor, BFloat16Tensor = torch.FloatTensor, torch.HalfTensor, torch.BFloat16Tensor


def _nothing(*_args, **_kwargs):
    pass


class Stream(contextlib.nullcontext):
    """Also an event, and a context that selects a stream or a device."""

    record = synchronize = wait = wait_event = wait_stream = _nothing

    def __init__(self, *_args, **_kwargs):
        super().__init__(self)

    def record_event(self, _event=None):
        return self


Event = current_stream = default_stream = device = stream = Stream
empty_cache = manual_seed = set_rng_state = synchronize = _nothing
nvtx = SimpleNamespace(range=Stream, range_push=_nothing, range_pop=_nothing)


def is_available():
    return True


is_initialized = is_available


def is_current_stream_capturing():
    return False


def current_device():
    return "cpu"


def device_count():
    return 1


def get_rng_state(*_args, **_kwargs):
    return torch.get_rng_state()


def get_device_name(_device=None):
    return "a CPU that poses as a GPU"


def get_device_capability(_device=None):
    return tuple(map(int, os.environ.get("REHEARSE_CAPABILITY", "9.0").split(".")))


def get_device_properties(_device=None):
    major, minor = get_device_capability()
    return SimpleNamespace(major=major, minor=minor, multi_processor_count=132)
