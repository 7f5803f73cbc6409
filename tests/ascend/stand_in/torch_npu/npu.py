"""`torch.npu`: the device, its streams and its graphs."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import torch

os.environ.update(TWIN_QUEUES="1", TWIN_NO_HOST="1")
library = ctypes.CDLL(Path(sys.prefix, "lib", "libstand_in_npu.so"))
library.stand_in_fractal_shape.restype = ctypes.POINTER(ctypes.c_int64 * 2)
library.aclGetRecentErrMsg.restype = library.aclrtGetSocName.restype = ctypes.c_char_p

_index = 0


def _acl(function, *arguments):
    library.stand_in_empty_task_queue()
    library.stand_in_set_device(_index)
    if getattr(library, function)(*arguments) != 0:
        raise RuntimeError(f"{function} failed: {library.aclGetRecentErrMsg().decode()}")


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 16


def set_device(device):
    global _index
    _index = device if isinstance(device, int) else torch.device(device).index
    library.stand_in_set_device(_index)


def current_device():
    return _index


def get_device_name(device=None):
    return library.aclrtGetSocName().decode()


def synchronize(device=None):
    _acl("aclrtSynchronizeDevice")


def set_op_timeout_ms(timeout):
    granted_us = ctypes.c_uint64()
    _acl("aclrtSetOpExecuteTimeOutV2", ctypes.c_uint64(1000 * timeout), ctypes.byref(granted_us))


# Random numbers come from the CPU's generator.
def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    pass


class Stream(torch.Stream):
    def __new__(cls, **fields):
        return super().__new__(cls, **(fields or {"device": "npu"}))

    @property
    def npu_stream(self):
        library.stand_in_empty_task_queue()
        return self.stream_id


def current_stream(device=None):
    own = torch.accelerator.current_stream()
    fields = ("stream_id", "device_index", "device_type")
    return Stream(**{name: getattr(own, name) for name in fields})


@contextlib.contextmanager
def stream(new):
    before = current_stream()
    torch.accelerator.set_stream(new)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _handle():
    return ctypes.c_void_p(current_stream().npu_stream)


class NPUGraph:
    def capture_begin(self):
        _acl("aclmdlRICaptureBegin", _handle(), 0)

    def capture_end(self):
        self._graph = ctypes.c_void_p()
        _acl("aclmdlRICaptureEnd", _handle(), ctypes.byref(self._graph))

    def replay(self):
        _acl("aclmdlRIExecuteAsync", self._graph, _handle())


@contextlib.contextmanager
def graph(npu_graph):
    synchronize()
    with stream(Stream()):
        npu_graph.capture_begin()
        try:
            yield
        finally:
            npu_graph.capture_end()
