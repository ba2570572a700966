"""Pipelines around a ResNet-18, beside the same with two lasting buffers and hand-written events.

Allocators and protect() are for good, so each contender is a process that runs this file.
"""

import json
import sys
import time

STEPS, SHAPE = 20, (256, 3, 256, 256)  # 192 MiB of float32
BY_HAND, SAFE = "by hand", "--safe"
WAYS = ("own pools", "install()", "install(mr)", "install(mr) for torch too", SAFE)
WORKS = (
    "Upload images and labels",
    "Upload four arrays",
    "Upload, and replay a graph",
    "Upload a batch ahead",
    "Read the previous result",
)


class Pipelines:
    def __init__(self, way):
        global cupy, interop, torch
        import cupy
        import torch
        import torchvision

        import interop

        self.way = way
        if way == SAFE:
            interop.protect()
        elif way.startswith("install"):
            mr = interop.DeviceMemoryResource() if "mr" in way else None
            interop.install(mr, libraries=["cupy"] + ["torch"] * ("torch" in way))
        torch.set_grad_enabled(False)
        self.model = torchvision.models.resnet18().cuda().half().eval()
        self.model.to(memory_format=torch.channels_last)
        self.upload = cupy.cuda.Stream(non_blocking=True)
        self.images = torch.rand(SHAPE).pin_memory().numpy()
        self.labels = torch.zeros(SHAPE[0], dtype=torch.int32).pin_memory().numpy()
        self.static, self.graph = torch.rand(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
        self.predict(self.static)
        with torch.cuda.graph(self.graph):
            self.predict(self.static)

    def predict(self, images):
        return self.model(images.to(torch.half, memory_format=torch.channels_last))

    def score(self, images, labels):
        return (self.predict(images).argmax(1) == labels).sum()

    def replay(self, images, _labels):
        self.static.copy_(images)
        self.graph.replay()

    def new_arrays(self, sources):
        arrays = [cupy.empty(source.shape, source.dtype) for source in sources]
        for array, source in zip(arrays, sources, strict=True):
            array.set(source)
        return arrays

    def feed(self, sources, compute):
        if self.way == BY_HAND:
            return self.feed_by_hand(sources, compute, ahead=0)
        take = torch.from_dlpack if self.way == SAFE else lambda x: interop.wrap(x).to_torch()
        for _ in range(STEPS):
            with self.upload:
                compute(*[take(array) for array in self.new_arrays(sources)])

    def feed_ahead(self, sources, compute):
        if self.way == BY_HAND:
            return self.feed_by_hand(sources, compute, ahead=1)

        def load():
            with self.upload:
                arrays = self.new_arrays(sources)
                if self.way == SAFE:
                    return arrays, self.upload.record()
                return [interop.wrap(array).mark_ready() for array in arrays], None

        coming = load()
        for step in range(STEPS):
            (batch, event), coming = coming, step + 1 < STEPS and load()
            if event:
                cupy.cuda.Stream.null.wait_event(event)
            compute(*map(torch.from_dlpack, batch))
            del batch

    def feed_by_hand(self, sources, compute, ahead):
        slots = [[cupy.empty(each.shape, each.dtype) for each in sources] for _ in range(2)]
        tensors = [list(map(torch.from_dlpack, slot)) for slot in slots]
        ready, free = ([cupy.cuda.Event(disable_timing=True) for _ in slots] for _ in "ab")
        default = cupy.cuda.Stream.null
        for step in range(STEPS + ahead):
            if step < STEPS:
                self.upload.wait_event(free[step % 2])
                for array, source in zip(slots[step % 2], sources, strict=True):
                    array.set(source, self.upload)
                ready[step % 2].record(self.upload)
            if step >= ahead:
                slot = (step - ahead) % 2
                default.wait_event(ready[slot])
                compute(*tensors[slot])
                free[slot].record(default)
        default.synchronize()

    def read_results(self):
        def use(scores):
            """Takes the host about half a step."""
            deadline = time.perf_counter() + 0.003
            while time.perf_counter() < deadline:
                scores[:16].argsort()

        if self.way in (BY_HAND, SAFE):
            slots = [torch.empty(SHAPE[0], 1000, pin_memory=True) for _ in range(2)]
            events = [torch.cuda.Event() for _ in slots]
            for step in range(STEPS):
                slots[step % 2].copy_(self.predict(self.static).float(), non_blocking=True)
                events[step % 2].record()
                if step:
                    events[1 - step % 2].synchronize()
                    use(slots[1 - step % 2].numpy())
            return
        pinned, previous = interop.PinnedMemoryResource(), None
        for _ in range(STEPS):
            latest = interop.wrap(self.predict(self.static).float()).copy(mr=pinned)
            if previous:
                use(previous.to_numpy())
            previous = latest

    def runs(self):
        batch = self.images, self.labels
        parts = list(self.images.reshape(4, -1, *SHAPE[1:]))
        yield lambda: self.feed(batch, self.score)
        yield lambda: self.feed(parts, lambda *each: self.predict(torch.cat(each)))
        yield lambda: self.feed(batch, self.replay)
        yield lambda: self.feed_ahead(batch, self.score)
        yield self.read_results

    def memory_of(self, run):
        """All that the pools have taken from the driver, in MiB."""
        torch.cuda.synchronize(), interop.drain(), torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks(), interop.DeviceMemoryResource().trim()
        run(), torch.cuda.synchronize()
        taken = cupy.get_default_memory_pool().total_bytes()
        if "torch" not in self.way:
            taken += torch.cuda.memory_reserved()
        if "mr" in self.way:
            report = interop.report()
            taken += sum(each.live + each.held for each in report.shares if each.place == "GPU 0")
            taken += report.cached.get("GPU 0", 0)
        return taken / 2**20

    def serve(self):
        memory = [self.memory_of(run) for run in self.runs()]
        for _ in sys.stdin:
            times = []
            for run in self.runs():
                start = time.perf_counter()
                run(), torch.cuda.synchronize()
                times.append((time.perf_counter() - start) / STEPS * 1e3)
            print(json.dumps(times + memory), flush=True)


def measure(rounds):
    from timing import children_in_turn, row

    columns = children_in_turn({way: [__file__, way] for way in (BY_HAND, *WAYS)}, rounds // 2)
    for index, work in enumerate(WORKS):
        ways = WAYS[: -1 if work == WORKS[-1] else None]  # the last has no hand-over to protect
        for times, suffix, target, unit in (
            (columns[index], "", 1.05, "ms"),
            (columns[len(WORKS) + index], ", peak memory", None, "MiB"),
        ):
            times = {way: times[way] for way in (*ways, BY_HAND)}
            worst = max(ways, key=lambda way, times=times: times[way]["median"])
            yield row(work + suffix, worst, BY_HAND, times, target, unit)


if __name__ == "__main__":
    Pipelines(sys.argv[1]).serve()
