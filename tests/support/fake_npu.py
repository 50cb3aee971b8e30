"""A stand-in for torch_npu, after its source. Tensors stay on the host and kernels go to the interpreter.

It checks what a real card would punish silently: a copy that stalls the stream, or a result read before its event.
"""

import sys
import threading
import types
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

GIB = 1 << 30
SEGMENT = 2 << 20  # the caching allocator reserves in these


class FakeNpu(TorchFunctionMode):
    """Plays `torch.npu`, and while entered takes over allocations on `npu:N` and copies to and from them."""

    def __init__(self, cards=2, total=8 * GIB):
        self.cards, self.total = cards, total
        self.outside_torch = 0  # other processes, CANN and PyPTO's own pools
        self.allocated = self.reserved = self.peak = 0
        self.places = {}  # storage address -> "pinned" or the card's name
        self.selected = {}  # thread -> card
        self.queue = []  # what the stream has yet to do
        self.finished = 0
        self.stalls = 0
        self.streams = [_Stream()]  # the last is current
        self.copies_by_stream = Counter()
        self.waits = self.replays = 0
        self.capturing = None  # the graph that is recording
        self.capture_error = None  # raised as a capture ends

    def install(self, monkeypatch, cann):
        (cann / "include" / "pto").mkdir(parents=True)
        for tool in ("bisheng", "g++", "make"):
            (cann / tool).touch(0o755)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(cann))
        monkeypatch.setenv("PATH", str(cann))
        monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
        monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu=self))

    def place(self, tensor):
        return self.places.get(tensor.untyped_storage().data_ptr(), "pageable")

    def device_count(self):
        return self.cards

    def set_device(self, index):
        self.selected[threading.current_thread()] = index

    def mem_get_info(self):
        assert threading.current_thread() in self.selected
        return self.total - self.reserved - self.outside_torch, self.total

    def memory_allocated(self):
        return self.allocated

    def memory_reserved(self):
        return self.reserved

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def empty_cache(self):
        self.reserved = -(-self.allocated // SEGMENT) * SEGMENT

    def synchronize(self, until=None):
        assert self.capturing is None
        self.waits += 1
        while self.finished < (len(self.queue) if until is None else until):
            self.queue[self.finished]()
            self.queue[self.finished] = None
            self.finished += 1

    def Event(self):
        return _Event(self)

    def Stream(self):
        return _Stream()

    def current_stream(self):
        return self.streams[-1]

    @contextmanager
    def stream(self, stream):
        depth = len(self.streams)
        self.streams.append(stream)
        try:
            yield
        finally:
            del self.streams[depth:]

    def NPUGraph(self):
        return _Graph(self)

    def graph_pool_handle(self):
        return object()

    @contextmanager
    def graph(self, graph, pool):
        """As in torch_npu, a capture that fails as it ends does not leave its stream."""
        self.streams.append(_Stream())
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
            if self.capture_error:
                raise self.capture_error
            self.streams.pop()

    def run_or_record(self, work):
        """A graph runs nothing while it records, and keeps the very tensors that it saw."""
        return self.capturing.work.append(work) if self.capturing else work()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("npu"):
            card = kwargs.pop("device")
            assert card == f"npu:{self.selected[threading.current_thread()]}"
            return self._allocate(func(*args, **kwargs), card)
        if kwargs.pop("pin_memory", False):
            return self._remember(func(*args, **kwargs).fill_(-7), "pinned", 0)
        if self.capturing and "out" in kwargs:
            self.run_or_record(lambda: func(*args, **kwargs))
            return kwargs["out"]
        if func is torch.Tensor.copy_:
            assert self.capturing is None
            target, source = args
            places = self.place(target), self.place(source)
            if kwargs.get("non_blocking"):
                self.copies_by_stream[self.current_stream()] += 1
            if "pinned" in places and not (target.is_contiguous() and source.is_contiguous()):
                self.stalls += 1
            if places[0] == places[1] != "pageable":
                return func(*args)
            if kwargs.get("non_blocking") and places[0] == "pinned":
                snapshot = source.clone()
                self.queue.append(lambda: target.copy_(snapshot))
                return target
            if places[0].startswith("npu") and (places[1] != "pinned" or not kwargs.get("non_blocking")):
                self.stalls += 1
            elif places[0].startswith("npu"):
                self.queue.append(lambda: None)
        return func(*args, **kwargs)

    def _allocate(self, tensor, card):
        if self.allocated + tensor.nbytes + self.outside_torch > self.total:
            raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {tensor.nbytes} bytes")
        self.allocated += tensor.nbytes
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, -(-self.allocated // SEGMENT) * SEGMENT)
        return self._remember(tensor, card, tensor.nbytes)

    def _remember(self, tensor, place, size):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        self.places[address] = place

        def free():
            self.places.pop(address, None)
            self.allocated -= size

        weakref.finalize(storage, free)
        return tensor


class _Graph:
    def __init__(self, npu):
        self.npu, self.work = npu, []

    def replay(self):
        self.npu.replays += 1
        for work in self.work:
            work()


class _Stream:
    def __init__(self):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class _Event:
    def __init__(self, npu):
        self.npu = npu

    def record(self):
        assert threading.current_thread() in self.npu.selected
        self.position = len(self.npu.queue)

    def query(self):
        return self.npu.finished >= self.position

    def synchronize(self):
        self.npu.synchronize(self.position)
