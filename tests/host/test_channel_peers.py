"""How a Channel reaches other processes, and what their closing, ending or death does."""

import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy
import pytest
from support import channels, process
from support.remote import Remote
from support.threads import eventually

from interop import Channel
from interop.sharing import peers

pytestmark = [
    pytest.mark.children,
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:.*os.fork"),
]


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def context(request):
    return multiprocessing.get_context(request.param)


@pytest.fixture(autouse=True)
def leaves_nothing():
    yield
    for child in multiprocessing.active_children():
        child.kill(), child.join()
    assert eventually(lambda: "interop-ring" not in Path("/proc/self/maps").read_text(), gc.collect)


def started(context, target, *arguments):
    (child := context.Process(target=target, args=arguments, daemon=True)).start()
    return child


def test_each_batch_goes_to_one_receiver_in_its_senders_order(context):
    channel, results = Channel(4000), context.Queue()
    for name in "ab":
        started(context, channels.send_numbers, channel, name, 300)
        started(context, channels.report_numbers, channel, results)
    seen = [results.get(timeout=60) for _ in range(2)]
    assert sorted(seen[0] + seen[1]) == [(name, n) for name in "ab" for n in range(300)]
    for share in seen:
        assert sorted(share, key=lambda each: each[0]) == sorted(share)


def test_a_quick_sender_does_not_end_it_for_one_that_is_still_starting(context):
    channel = Channel()
    started(context, channels.send_numbers, channel, "slow", 3)
    channels.send_numbers(channel, "quick", 3)
    assert len([*channels.everything(channel)]) == 6


def test_a_parent_may_close_it_after_its_senders_have_ended():
    context, channel = multiprocessing.get_context("fork"), Channel()
    learner = started(context, channels.report_numbers, channel, results := context.Queue())
    for name in "ab":
        started(context, channels.send_numbers, channel, name, 2, "numpy", False).join()
        learner.join(0.8)
    channel.close()
    assert len(results.get(timeout=10)) == 4


def test_its_maker_closes_it_for_senders_that_stay():
    channel = Channel()
    with Remote() as child:
        child("channel.send(1)", channel=channel), channel.close()
        assert [*channels.everything(channel)] == [1]
        with pytest.raises(BrokenPipeError, match="the process that made it has closed it"):
            child("channel.send(2)")


def test_a_forked_child_that_was_not_given_it_is_no_peer():
    context, channel = multiprocessing.get_context("fork"), Channel()
    started(context, channels.hold)
    started(context, channels.send_numbers, channel, "a", 2)
    assert len([*channels.everything(channel)]) == 2


def test_a_forked_child_may_use_it_all_the_same():
    channel = Channel()
    started(multiprocessing.get_context("fork"), lambda: channels.send_numbers(channel, "a", 2))
    assert len([*channels.everything(channel)]) == 2


def test_the_tasks_of_a_pool():
    channel = Channel(4000)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tasks = [pool.submit(channels.send_numbers, channel, n, 20, closes=False) for n in range(5)]
        assert len([channel.receive("numpy", 60) for _ in range(100)]) == 100
        [task.result() for task in tasks]


def test_a_review_while_another_process_takes_and_leaves_seats():
    channel = Channel(4000)
    guest = started(multiprocessing.get_context("spawn"), channels.come_and_go, channel)
    assert channel.receive("numpy", 60) == "started"
    for _ in range(10_000):
        channel._member.queue.review()
    assert guest.is_alive()


def test_a_sender_that_ends_without_closing(context):
    channel = Channel()
    started(context, channels.send_numbers, channel, "a", 1, "numpy", False)
    assert channel.receive("numpy", 60)["number"] == 0
    with pytest.raises(ConnectionResetError, match=r"ended without close\(\)"):
        channel.receive("numpy", 20)


def test_a_peer_that_is_killed_as_it_starts(context):
    channel = Channel(8)
    (child := started(context, channels.hold, channel)).kill()
    with pytest.raises(ConnectionResetError, match=f"process {child.pid} has died"):
        channel.receive("numpy", 20)


def test_the_error_comes_only_once_nobody_is_left_and_a_new_sender_ends_it():
    channel = Channel()
    with Remote() as first, Remote() as second, Remote() as third:
        first("channel.send(1)", channel=channel), second("", channel=channel)
        first.end("kill")
        assert channel.receive("numpy", 0) == 1
        with pytest.raises(TimeoutError):
            channel.receive("numpy", 0.3)
        second.end("kill")
        with pytest.raises(ConnectionResetError):
            channel.receive("numpy", 20)
        third("channel.send(2); channel.close()", channel=channel)
        assert [*channels.everything(channel)] == [2]


@pytest.mark.parametrize("how", ["kill", "close", "exit"])
def test_a_sender_whose_receiver_has_gone(how):
    channel = Channel(800)
    with Remote() as child:
        channel.send(1), child("channel.receive('numpy')", channel=channel)
        child("channel.close()") if how == "close" else child.end(how)
        words = {"kill": "has died", "close": "has closed", "exit": "has ended"}[how]
        with pytest.raises(BrokenPipeError, match=f"no receiver left.*{words}"):
            for _ in range(101):
                channel.send(numpy.ones(1), 20)


def test_a_send_after_the_end_is_not_lost_in_silence():
    channel = Channel()
    copy = pickle.loads(pickle.dumps(channel))
    copy.close()
    with pytest.raises(EOFError):
        copy.receive("numpy", 5)
    with pytest.raises(BrokenPipeError, match="has ended"):
        channel.send(1)


def test_a_peer_that_dies_with_the_lock_and_half_a_batch():
    channel = Channel(800)
    with Remote() as child:
        code = """
            from interop.sharing.queue import Sizes
            queue = channel._member.queue
            kept = channel._member.reserve(Sizes(512, 0, 0, 512), 0)
            channel.send("after the gap")
            queue.lock.__enter__()
        """
        child(code, channel=channel), child.end("kill")
    with pytest.raises(ConnectionResetError):
        channel.receive("numpy", 20)
    channel.send(numpy.ones(100), 20)
    assert channel.receive("numpy", 0).size == 100


def test_small_batches_do_not_starve_a_large_one():
    context, channel = multiprocessing.get_context("fork"), Channel(4000)
    started(context, channels.send_numbers, channel, "small", 10**9)
    channel.receive("numpy", 20)
    started(context, lambda own: own.send({"from": "large", "x": numpy.ones(500)}), channel)
    assert any(channel.receive("numpy", 20)["from"] == "large" for _ in range(20000))


def test_ctrl_c_at_any_moment_leaves_it_in_order():
    program = """
        import random, signal, numpy, interop
        channel, seen, is_armed = interop.Channel(4096), [], False
        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        channel.send(numpy.ones(1)), channel.receive("numpy")
        for number in range(3000):
            for call, given in ((channel.send, numpy.full(64, number)), (channel.receive, "numpy")):
                try:
                    is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
                    seen.append(call(given, 0))
                    is_armed = False
                except (KeyboardInterrupt, TimeoutError):
                    is_armed = False
        seen = [each for each in seen if each is not None]
        assert all((a == a[0]).all() and a[0] < b[0] for a, b in zip(seen, seen[1:]))
        try:
            while True:
                channel.receive("numpy", 0.2)
        except TimeoutError:
            channel.send(numpy.ones(512), 5)
            print(channel.receive("numpy", 5).size)
    """
    assert process.run(program, quiet=False).strip() == "512"


def test_a_process_that_is_no_relative_and_has_no_gpu():
    channel = Channel()
    program = f"""
        import pickle, numpy, interop
        channel = pickle.loads({pickle.dumps(channel)})
        channel.send(numpy.arange(3)), channel.close()
        assert not interop._native.cuda_is_running()
    """
    process.run(program, gpu=False)
    assert [each.tolist() for each in channels.everything(channel)] == [[0, 1, 2]]


def test_who_may_not_open_it(monkeypatch):
    with Remote() as child:
        pickled = child("import interop, pickle; result = pickle.dumps(c := interop.Channel())")
        name = child("result = c._member.queue.name")
        with pytest.raises(BufferError, match="has dropped the channel"):
            pickle.loads(pickled.replace(name, bytes(16)))
        someone_else = os.geteuid() + 1
        with monkeypatch.context() as patch, pytest.raises(BufferError, match="another user"):
            patch.setattr(os, "geteuid", lambda: someone_else)
            pickle.loads(pickled)
        with monkeypatch.context() as patch, pytest.raises(BufferError, match="PID namespace"):
            patch.setattr(peers, "has_gone", lambda _: True)
            pickle.loads(pickled)
        gc.collect()
        child.end("kill")
        with pytest.raises(BufferError, match="has gone"):
            pickle.loads(pickled)
