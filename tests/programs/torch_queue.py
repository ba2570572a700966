"""Tensors through torch's queue: torch_queue.py CASE, or CASE right for its correct twin.

It prints how many batches the reader saw wrong.
"""

import sys

import torch
import torch.multiprocessing as multiprocessing
from support import cuda

BATCHES, SIZE = 4, 1024
CASE, IS_RIGHT = sys.argv[1], sys.argv[2:] == ["right"]


def hold(stream):
    """Its patience ends it, so a wait for it is only slow."""
    cuda.Latch(stream.cuda_stream or 1, patience=0.3)


def send(queue, answers):
    cuda.prepare()
    side = torch.cuda.Stream()
    anchor = torch.zeros(SIZE, device="cuda")  # keeps the segment open in the reader
    queue.put(anchor), answers.get()
    for number in range(1, BATCHES + 1):
        batch = torch.zeros(SIZE, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side if CASE == "early" else None):
            hold(side) if CASE == "early" else None
            batch.fill_(number)  # the write
        if IS_RIGHT:
            torch.cuda.default_stream().wait_stream(side)
        queue.put(batch), answers.get()
        if CASE == "refill":
            batch.fill_(-1)  # the refill
        elif CASE == "reuse":
            del batch
            torch.cuda.ipc_collect()
            junk = [torch.empty(SIZE, device="cuda").fill_(-1) for _ in range(8)]  # the reuse
            del junk
        torch.cuda.synchronize()
    queue.put(None), answers.get()


def receive(queue, answers):
    cuda.prepare()
    side, seen = torch.cuda.Stream(), torch.zeros(BATCHES, SIZE, device="cuda")
    anchor = queue.get()
    seen[0].copy_(anchor), torch.cuda.synchronize(), answers.put(None)
    for row in seen:
        batch = queue.get()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hold(side) if CASE != "early" else None
            row.copy_(batch)  # the read
        batch.record_stream(side)
        if IS_RIGHT or CASE == "early":
            side.synchronize()
        del batch
        answers.put(None)
    queue.get(), torch.cuda.synchronize()
    print(sum(not (row == number).all() for number, row in enumerate(seen, 1)))
    del anchor
    answers.put(None)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queues = context.Queue(), context.Queue()
    (sender := context.Process(target=send, args=queues)).start()
    receive(*queues), sender.join()
    sys.exit(sender.exitcode)
