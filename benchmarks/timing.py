"""Times several statements in turn, round after round, so that they meet the same conditions."""

import gc
import json
import statistics
import subprocess
import sys
import time
import timeit

from support import process


def summary(samples):
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {"median": median, "spread": (high - low) / median}


def interleave(contenders, rounds):
    """Each contender returns one sample. The first round is a warm-up."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, sample in contenders.items():
            samples[name].append(sample())
    return {name: summary(taken[1:]) for name, taken in samples.items()}


def children_in_turn(commands, rounds):
    """Each child answers a line of input with a list of samples. Gives the times for each place."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    children = {
        name: subprocess.Popen([sys.executable, *words], env=process.environment(), **pipes)
        for name, words in commands.items()
    }
    answers = {name: [] for name in children}
    for _ in range(rounds + 1):
        for name, child in children.items():
            print(file=child.stdin)
            answers[name].append(json.loads(child.stdout.readline()))
    for child in children.values():
        child.communicate()
    columns = [map(summary, zip(*rows[1:], strict=True)) for rows in answers.values()]
    return [dict(zip(children, each, strict=True)) for each in zip(*columns, strict=True)]


def per_call(statement, namespace, settle, seconds=0.01):
    """A contender that gives nanoseconds per call, with the collector on and `settle` included."""
    timer = timeit.Timer(statement, gc.enable, globals=namespace)
    timer.timeit(20)
    calls = max(20, int(seconds * 50 / timer.timeit(50)))

    def sample():
        elapsed, start = timer.timeit(calls), time.perf_counter()
        settle()
        return (elapsed + time.perf_counter() - start) / calls * 1e9

    return sample


def work_on():
    deadline = time.perf_counter() + 0.001
    while time.perf_counter() < deadline:
        pass


def alone(call, make, before, fresh=False, samples=30):
    """The median of calls that each follow `before`. A `fresh` array's end is timed too."""
    kept = make()

    def sample():
        times = []
        for _ in range(samples):
            arrays = [make() if fresh else kept]
            before()
            start = time.perf_counter_ns()
            call(arrays.pop())
            times.append(time.perf_counter_ns() - start)
        return statistics.median(times)

    return sample


def row(work, ours, peer, times, target=None, unit="ns"):
    """One comparison. `times` may hold more contenders, such as other peers and floors."""
    ratio = times[ours]["median"] / times[peer]["median"]
    return {
        "work": work,
        "ours": ours,
        "peer": peer,
        "ratio": ratio,
        "target": target,
        "unit": unit,
        "times": times,
    }
