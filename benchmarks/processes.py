"""GPU batches from another process: a Channel and share(), beside torch's queue."""

import gc
import time
from functools import partial

import torch
import torch.multiprocessing as multiprocessing
from timing import interleave, row

import interop

IN_FLIGHT = 32  # batches, for each way
KIB = 256  # floats


def made(count, size):
    return {n: torch.full((size,), 1.0, device="cuda") for n in range(count)}


def summed(batch):
    return [each.sum() for each in batch.values()]


def shared(pool, size):
    buffer = interop.empty(size, "float32", mr=pool)
    buffer.to_torch().fill_(1.0)
    return buffer.share()


def free_after_trim():
    gc.collect(), torch.cuda.synchronize(), torch.cuda.ipc_collect(), torch.cuda.empty_cache()
    time.sleep(0.1)  # a dropped channel's memory goes back on another thread
    return torch.cuda.mem_get_info()[0]


def produce(orders, queue):
    pool = interop.DeviceMemoryResource(ipc_enabled=True)
    for way, batches, count, size in iter(orders.recv, None):
        handles = []  # they must last until they are opened
        if way == "trim":
            orders.send(free_after_trim())
        for _ in range(batches):
            if way == "share":
                handles.append(shared(pool, size))
                queue.put(handles[-1])
            else:
                (queue.put if way == "queue" else way.send)(made(count, size))
        orders.recv()


def training_step():
    """Gives a step of 2 ms of Python and 3 ms of GPU."""
    matrix = torch.rand(2048, 2048, device="cuda")
    (matrix @ matrix).sum().item()
    start = time.perf_counter()
    [matrix @ matrix for _ in range(20)], torch.cuda.synchronize()
    products = round(3e-3 / ((time.perf_counter() - start) / 20))

    def step(batch):
        deadline = time.perf_counter() + 2e-3
        summed(batch)
        for _ in range(products):
            matrix @ matrix
        while time.perf_counter() < deadline:
            pass

    return step


def timed(take, use, batches):
    """Gives µs a batch, from the first one's arrival."""
    use(take()), torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(batches - 1):
        use(take())
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (batches - 1) * 1e6


def measure(rounds):
    context = multiprocessing.get_context("spawn")
    (orders, theirs), queue = context.Pipe(), context.Queue(IN_FLIGHT)
    (producer := context.Process(target=produce, args=(theirs, queue), daemon=True)).start()

    def peak(room, use):
        """Gives the MiB that both processes take. torch's caches stay at their peak."""
        orders.send(("trim", 0, 0, 0)), orders.recv(), orders.send("over")
        free, way = free_after_trim(), interop.Channel(room << 26) if room else "queue"
        orders.send((way, 60, 1, 65536 * KIB))
        timed(lambda: way.receive("torch") if room else queue.get(), use, 60)
        taken = free - torch.cuda.mem_get_info()[0]
        orders.send("over")
        return taken / (1 << 20)

    def compare(batches, count, size, use=summed, ours="Channel"):
        channel = interop.Channel(IN_FLIGHT * count * size * 4)

        def fed(way, take):
            orders.send((way, batches, count, size))
            elapsed = timed(take, use, batches)
            orders.send("over")
            return elapsed

        ways = {
            "Channel": lambda: fed(channel, lambda: channel.receive("torch")),
            "share": lambda: fed("share", lambda: {0: queue.get().open().to_torch()}),
            "torch's queue": lambda: fed("queue", queue.get),
            "one process": lambda: timed(lambda: made(count, size), use, batches),
        }
        return interleave({x: ways[x] for x in (ours, "torch's queue", "one process")}, rounds)

    for work, *load in [
        ("A batch of 256 KiB from another process", 400, 1, 256 * KIB),
        ("A batch of 8 arrays of 256 KiB from another process", 200, 8, 256 * KIB),
        ("A batch of 200 arrays of 64 KiB from another process", 20, 200, 64 * KIB),
        ("A batch of 64 MiB from another process", 200, 1, 65536 * KIB),
    ]:
        yield row(work, "Channel", "torch's queue", compare(*load), 0.333, "µs")
    times = compare(100, 8, 256 * KIB, step := training_step())
    yield row("A step that another process feeds", "Channel", "one process", times, 1.1, "µs")
    times = compare(200, 1, 256 * KIB, ours="share")
    yield row("share() and open() of 256 KiB", "share", "torch's queue", times, 1.0, "µs")
    for work, use in [("summed", summed), ("for a step", step)]:
        rooms = {"Channel": IN_FLIGHT, "Channel with room for 2": 2, "torch's queue": 0}
        peaks = interleave({x: partial(peak, room, use) for x, room in rooms.items()}, rounds)
        work = f"Peak GPU memory of batches of 64 MiB, {work}"
        yield row(work, "Channel", "torch's queue", peaks, unit="MiB")
    orders.send(None), producer.join()
