"""Times several statements in turn, round after round, so that they meet the same conditions."""

import gc
import statistics
import time
import timeit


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
