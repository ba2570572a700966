"""Peers for a channel, which a new process imports by name, and two long trials.

python -m support.channels soak BATCHES LIBRARY...    checks every batch of two senders
python -m support.channels kills TRIES                kills a peer at random moments
"""

import contextlib
import itertools
import multiprocessing
import random
import sys
import threading
import time

import numpy

import interop
from support import cuda


def made(library, size, value):
    if library == "interop":
        (array := interop.empty(size, "int32")).fill(value)
        return array
    values = numpy.full(size, value, "int32")
    return interop.convert(values, library, device=None if library == "numpy" else "cuda")


def send_numbers(channel, name, count, library="numpy", closes=True):
    for number in range(count):
        channel.send({"from": name, "number": number, "values": made(library, 100, number)})
    if closes:
        channel.close()


def everything(channel, library="numpy"):
    while True:
        try:
            yield channel.receive(library, timeout=60)
        except EOFError:
            return


def report_numbers(channel, results):
    results.put([(each["from"], each["number"]) for each in everything(channel)])


def hold(_channel=None):
    time.sleep(60)


def come_and_go(channel):
    channel.send("started")
    table = channel._member.queue.peers
    while True:
        table.leave(table.add(0))


def _delay_sometimes(chance):
    if random.random() < chance:
        cuda.Latch(1, patience=random.random() / 200)


def _size(number):
    """Few sizes, since JAX compiles for each."""
    return 1 << 18 if number % 97 == 0 else (1, 33, 1000, 4099)[number * 7919 % 4]


def _send_soak(channel, name, count, libraries):
    cuda.prepare()
    for number in range(count):
        library = random.choice(libraries)
        array = made(library, _size(number), 2 * number + name)
        _delay_sometimes(0.002)
        channel.send((name, number, library, array))
        if library != "jax":
            interop.wrap(array).fill(-1)
    channel.close()


def _receive_soak(channel, libraries, results):
    cuda.prepare()
    seen, wrong, pairs, latest, kept = 0, 0, set(), {0: -1, 1: -1}, []
    while kept is not None:
        try:
            _delay_sometimes(0.002)
            kept.append((target := random.choice(libraries), channel.receive(target, 120)))
            if len(kept) < 32:  # reading one at once would hide an early reuse
                continue
            batches, kept = kept, []
        except EOFError:
            batches, kept = kept, None
        for target, (name, number, source, array) in batches:
            values = interop.convert(array, "numpy")
            is_whole = values.size == _size(number) and (values == 2 * number + name).all()
            wrong += not is_whole or number <= latest[name]
            seen, latest[name] = seen + 1, number
            pairs.add((source, target))
    results.put((seen, wrong, pairs))


def soak(count, libraries):
    """Gives the batches seen, those that were wrong, and the pairs of libraries."""
    context, channel = multiprocessing.get_context("spawn"), interop.Channel("4MiB")
    results = context.Queue()
    jobs = [(_send_soak, (channel, name, count // 2, libraries)) for name in (0, 1)]
    jobs += [(_receive_soak, (channel, libraries, results))] * 2
    peers = [context.Process(target=run, args=arguments, daemon=True) for run, arguments in jobs]
    for peer in peers:
        peer.start()
    seen, wrong, pairs = zip(results.get(timeout=500), results.get(timeout=500), strict=True)
    for peer in peers:
        peer.join()
    assert [peer.exitcode for peer in peers] == [0] * 4
    return sum(seen), sum(wrong), len(set.union(*pairs))


def _send_for_good(channel, started):
    cuda.prepare()
    for number in itertools.count():
        array = made("interop", _size(number), number)
        _delay_sometimes(0.2)
        channel.send([array, numpy.full(_size(number), number)])
        if not number:
            started.send(None)


def _receive_for_good(channel, started):
    cuda.prepare()
    for number in itertools.count():
        _delay_sometimes(0.2)
        channel.receive("interop")
        if not number:
            started.send(None)


def kill_once(context, role):
    """Gives the seconds from the kill to the survivor's error."""
    channel, (heard, started), killed = interop.Channel("4MiB"), context.Pipe(False), []
    run = _send_for_good if role == "sender" else _receive_for_good
    victim = context.Process(target=run, args=(channel, started), daemon=True)

    def kill():
        if random.random() < 0.8:  # or else it may still be starting
            heard.poll(60)
        time.sleep(random.random() / 10)
        victim.kill(), killed.append(time.monotonic())

    victim.start()
    (killer := threading.Thread(target=kill)).start()
    try:
        for number in itertools.count():
            if role == "sender":
                batch = channel.receive("numpy", 60)
                assert all(x.size == _size(number) and (x == number).all() for x in batch)
            else:
                channel.send(made("interop", _size(number), number), 60)
    except ConnectionError as error:
        noticed = time.monotonic()
        assert f"process {victim.pid} has died" in str(error)
    killer.join(), victim.join(), cuda.sync()
    with contextlib.suppress(TimeoutError, ConnectionError):
        while True:
            channel.receive("interop", 0)
    channel.send(made("interop", 1 << 20, 7), 10)  # so all that the victim held is free again
    assert (channel.receive("numpy", 10) == 7).all()
    return noticed - killed[0]


def kills(tries):
    """Gives the longest time to an error."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.cuda", "interop._convert.parcels"])
    cuda.prepare()
    return max(kill_once(context, ("sender", "receiver")[each % 2]) for each in range(tries))


if __name__ == "__main__":
    if sys.argv[1] == "soak":
        print("seen, wrong, pairs:", soak(int(sys.argv[2]), sys.argv[3:]))
    else:
        print(f"every error came within {kills(int(sys.argv[2])):.2f} seconds")
