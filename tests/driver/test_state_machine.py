"""Random programs, against a model of what each block holds and who still shares it."""

from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import cuda, sim
from support.cuda import Latch, RawStream
from support.dlpack import Consumer

import interop

BYTES = 256
index = st.integers(0, 11)
with_buffers = precondition(lambda self: self.buffers)


@dataclass
class Block:
    pointer: int
    value: int
    capsules: list = field(default_factory=list)


class Program(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.mr = interop.TrackingResource(interop.DeviceMemoryResource())
        self.streams = [interop.Stream(), interop.Stream(), interop.Stream(), RawStream()]
        self.buffers, self.blocks, self.latches, self.reads = [], [], [], []
        self.writes = 0

    def stream(self, number):
        return self.streams[number % len(self.streams)]

    def pick(self, number):
        return self.buffers[number % len(self.buffers)]

    def next_value(self):
        self.writes += 1
        return self.writes % 200 + 1

    def read(self, block, stream):
        self.reads.append((cuda.read(stream, block.pointer, BYTES), block.value))

    @rule(on=index)
    def allocate(self, on):
        buffer = self.mr.allocate(BYTES, stream=self.stream(on))
        self.blocks.append(block := Block(buffer.handle, self.next_value()))
        cuda.write(self.stream(on), block.pointer, block.value, BYTES)
        self.buffers.append((buffer, block))

    @with_buffers
    @rule(which=index)
    def view(self, which):
        buffer, block = self.pick(which)
        self.buffers.append((buffer.view(), block))

    @with_buffers
    @rule(which=index, on=index)
    def export(self, which, on):
        (buffer, block), stream = self.pick(which), self.stream(on)
        block.capsules.append(Consumer(buffer.__dlpack__(stream=stream.handle)))
        self.read(block, stream)

    @rule(which=index)
    def drop_capsule(self, which):
        if exported := [block for block in self.blocks if block.capsules]:
            exported[which % len(exported)].capsules.pop().delete()

    @with_buffers
    @rule(which=index, on=index, how=st.sampled_from(["read", "write", "fill"]))
    def use(self, which, on, how):
        (buffer, block), stream = self.pick(which), self.stream(on)
        if how != "read":
            block.value = self.next_value()
        if how == "fill":
            return buffer.fill(block.value, stream=stream)
        with buffer.use(stream, write=how == "write") as pointer:
            if how == "write":
                cuda.write(stream, pointer, block.value, BYTES)
            self.read(block, stream)

    @with_buffers
    @rule(which=index, on=index)
    def move(self, which, on):
        self.pick(which)[0].set_deallocation_stream(self.stream(on))

    @with_buffers
    @rule(which=index, on=st.none() | index)
    def close(self, which, on):
        buffer, _ = self.buffers.pop(which % len(self.buffers))
        buffer.close(None if on is None else self.stream(on))

    @with_buffers
    @rule(which=index)
    def release(self, which):
        buffer, block = self.pick(which)
        if block.capsules or sum(other is block for _, other in self.buffers) > 1:
            with pytest.raises(BufferError):
                buffer.release()
            return
        del self.buffers[which % len(self.buffers)]
        pointer, size, stream = buffer.release()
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

    @rule(blocks=st.sampled_from([0, 2, 1000]))
    def set_budget(self, blocks):
        interop.configure(max_held_bytes=blocks * BYTES)

    @invariant()
    def shared_blocks_are_live(self):
        shared = {block.pointer for _, block in self.buffers}
        shared |= {block.pointer for block in self.blocks if block.capsules}
        assert shared <= {block.ptr for block in self.mr.live()}
        assert not sim.take_violations()

    def teardown(self):
        for block in self.blocks:
            for capsule in block.capsules:
                capsule.delete()
        self.buffers.clear()
        for latch in self.latches:
            latch.open()
        interop.drain()
        cuda.sync()
        assert self.mr.live_bytes == 0
        assert not any(latch.timed_out for latch in self.latches)
        assert all((seen == value).all() for seen, value in self.reads)


TestProgram = Program.TestCase
TestProgram.settings = settings(
    max_examples=120,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
