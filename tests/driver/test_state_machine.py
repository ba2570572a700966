"""Random programs, against a model of what each block holds and who still shares it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import cuda, sim
from support.cuda import Latch, RawStream
from support.dlpack import Consumer
from support.resources import Cai

import interop

BYTES = 256
index = st.integers(0, 11)
with_buffers = precondition(lambda self: self.buffers)


@dataclass(eq=False)
class Block:
    pointer: int
    bytes: np.ndarray
    capsules: list = field(default_factory=list)


@dataclass
class Window:
    """A Buffer, and the part of a block that it shows."""

    buffer: interop.Buffer
    block: Block
    start: int = 0
    # It is a Buffer of its own, which keeps the first one alive through its owner.
    wrapped: bool = False

    @property
    def model(self):
        return self.block.bytes[self.start : self.start + self.buffer.size]


class Program(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.mr = interop.TrackingResource(interop.DeviceMemoryResource())
        self.streams = [interop.Stream(), interop.Stream(), interop.Stream(), RawStream()]
        self.threads = [ThreadPoolExecutor(1, initializer=cuda.prepare) for _ in range(2)]
        self.buffers, self.blocks, self.latches, self.reads = [], [], [], []
        self.writes, self.aliased = 0, set()

    def stream(self, number):
        return self.streams[number % len(self.streams)]

    def pick(self, number):
        return self.buffers[number % len(self.buffers)]

    def on_thread(self, number, work, *arguments, **keywords):
        if number % 3 == 2:
            return work(*arguments, **keywords)
        return self.threads[number % 3].submit(work, *arguments, **keywords).result(30)

    def change(self, window):
        """The next value, which the model now has in the window."""
        self.writes += 1
        window.model[:] = value = self.writes % 200 + 1
        return value

    def write(self, window, stream):
        cuda.write(stream, window.buffer.handle, self.change(window), window.buffer.size)

    def read(self, window, stream):
        seen = cuda.read(stream, window.buffer.handle, window.buffer.size)
        self.reads.append((seen, window.model.copy()))

    @rule(on=index, thread=index)
    def allocate(self, on, thread):
        buffer = self.on_thread(thread, self.mr.allocate, BYTES, stream=self.stream(on))
        self.blocks.append(block := Block(buffer.handle, np.zeros(BYTES, "u1")))
        self.buffers.append(window := Window(buffer, block))
        self.write(window, self.stream(on))

    @with_buffers
    @rule(which=index, skip=st.integers(0, 3), keep=st.integers(1, 4))
    def view(self, which, skip, keep):
        whole = self.pick(which)
        offset = whole.buffer.size * skip // 4
        part = whole.buffer.view(shape=-(-(whole.buffer.size - offset) * keep // 4), offset=offset)
        self.buffers.append(Window(part, whole.block, whole.start + offset, whole.wrapped))

    @with_buffers
    @rule(which=index, on=index, thread=index, how=st.sampled_from(["cai", "capsule"]))
    def wrap_again(self, which, on, thread, how):
        window, stream = self.pick(which), self.stream(on)
        self.aliased.add(window.block)
        interop.configure(max_held_bytes=1 << 30)
        if how == "cai":  # an array that knows nothing of the work on other streams
            alias = self.on_thread(
                thread, interop.wrap, Cai(window.buffer.view(), stream=stream.handle)
            )
        else:
            capsule = window.buffer.__dlpack__(stream=stream.handle)
            alias = self.on_thread(thread, interop.wrap, capsule, stream=stream)
        self.buffers.append(Window(alias, window.block, window.start, True))

    @with_buffers
    @rule(which=index, on=index, thread=index, writes=st.booleans())
    def export(self, which, on, thread, writes):
        window, stream = self.pick(which), self.stream(on)
        capsule = self.on_thread(thread, window.buffer.__dlpack__, stream=stream.handle)
        window.block.capsules.append(Consumer(capsule))
        if writes:
            self.write(window, stream)
        self.read(window, stream)

    @rule(which=index, thread=index)
    def drop_capsule(self, which, thread):
        if exported := [block for block in self.blocks if block.capsules]:
            self.on_thread(thread, exported[which % len(exported)].capsules.pop().delete)

    @with_buffers
    @rule(which=index, on=index, thread=index, how=st.sampled_from(["read", "write", "fill"]))
    def use(self, which, on, thread, how):
        window, stream = self.pick(which), self.stream(on)
        if how == "fill":
            return self.on_thread(thread, window.buffer.fill, self.change(window), stream=stream)
        with window.buffer.use(stream, write=how == "write"):
            if how == "write":
                self.write(window, stream)
            self.read(window, stream)

    @with_buffers
    @rule(which=index, on=index)
    def move(self, which, on):
        self.pick(which).buffer.set_deallocation_stream(self.stream(on))

    @with_buffers
    @rule(which=index, on=st.none() | index, thread=index)
    def close(self, which, on, thread):
        buffer = self.buffers.pop(which % len(self.buffers)).buffer
        self.on_thread(thread, buffer.close, None if on is None else self.stream(on))

    @with_buffers
    @rule(which=index)
    def release(self, which):
        window = self.pick(which)
        block = window.block
        if window.wrapped or block.capsules or sum(w.block is block for w in self.buffers) > 1:
            with pytest.raises(BufferError):
                window.buffer.release()
        elif block not in self.aliased:  # an alias that is still held has a share
            del self.buffers[which % len(self.buffers)]
            pointer, size, stream = window.buffer.release()
            cuda.write(stream, pointer, 0, size)
            self.mr.deallocate(pointer, size, stream=stream)

    @rule(on=index)
    def hold_a_stream(self, on):
        self.latches.append(Latch(self.stream(on), patience=30))

    @rule()
    def open_a_latch(self):
        if self.latches:
            self.latches.pop(0).open()

    @rule(on=index)
    def replace_a_stream(self, on):
        self.streams[on % len(self.streams)] = type(self.stream(on))()

    # Past the budget, a wrapped block would make the host wait for a latch.
    @precondition(lambda self: not self.aliased)
    @rule(blocks=st.sampled_from([0, 2, 1000]))
    def set_budget(self, blocks):
        interop.configure(max_held_bytes=blocks * BYTES)

    @invariant()
    def shared_blocks_are_live(self):
        shared = {window.block.pointer for window in self.buffers}
        shared |= {block.pointer for block in self.blocks if block.capsules}
        assert shared <= {block.ptr for block in self.mr.live()}
        assert not sim.take_violations()

    def teardown(self):
        for block in self.blocks:
            for capsule in block.capsules:
                capsule.delete()
        self.buffers.clear()
        for thread in self.threads:
            thread.shutdown()
        for latch in self.latches:
            latch.open()
        interop.drain()
        cuda.sync()
        assert self.mr.live_bytes == 0
        assert not any(latch.timed_out for latch in self.latches)
        assert all((seen == value).all() for seen, value in self.reads)


TestProgram = Program.TestCase
TestProgram.settings = settings(
    max_examples=200,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
