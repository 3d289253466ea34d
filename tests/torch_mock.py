"""Lets torch's CPU tensors pass for CUDA ones, as the mock driver's memory is the host's."""

import ctypes
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

STREAM = 0x5EED_0000_0001


def pretend(path, patch=setattr):
    """Gives the driver. A graph replays our launches, and adds the time that others took."""
    driver = ctypes.CDLL(str(path))
    clock = ctypes.c_double.in_dll(driver, "clock_milliseconds")

    class Event(SimpleNamespace):
        def record(self):
            self.at = clock.value

        def synchronize(self):
            pass

        def elapsed_time(self, later):
            return later.at - self.at

    class Graph(ctypes.c_void_p):
        def replay(self):
            driver.cuGraphLaunch(self, None)
            clock.value += self.milliseconds

    @contextmanager
    def capture(graph):
        before = clock.value
        driver.cuStreamBeginCapture_v2(None, 0)
        yield
        driver.cuStreamEndCapture(None, ctypes.byref(graph))
        graph.milliseconds = clock.value - before

    stream = SimpleNamespace(cuda_stream=STREAM)
    parts = {"device": nullcontext, "current_stream": lambda: stream, "is_available": lambda: True}
    for name, part in {**parts, "Event": Event, "CUDAGraph": Graph, "graph": capture}.items():
        patch(torch.cuda, name, part)
    patch(torch._C, "_cuda_getDevice", lambda: -1)
    patch(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM)
    return driver


def taking_6_ms(library_calls, driver, error=(0,)):
    """For bench/cuda.py's function of that name. The calls' results are off by `error[0]`."""
    clock = ctypes.c_double.in_dll(driver, "clock_milliseconds")

    def timed(w, tensors):
        def call(compute):
            clock.value += 6
            return compute() + error[0] * (tensors[0].dtype != torch.float64)

        return {form: lambda c=c: call(c) for form, c in library_calls(w, tensors).items()}

    return timed
