"""Promise 6 for resources and owners written in Python."""

import gc
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from support import process
from support.dlpack import Consumer
from support.resources import Recording
from support.threads import delete_on_native_thread, eventually, on_new_thread

import interop


class Raising(Recording):
    def deallocate(self, ptr, size, *, stream=None):
        super().deallocate(ptr, size, stream=stream)
        raise KeyError("no such block")


def in_a_cycle(value):
    cycle = [value]
    cycle.append(cycle)


def test_a_native_thread_needs_no_gil_and_the_free_follows_by_itself():
    mr = Recording()
    delete_on_native_thread(Consumer(mr.allocate(8).__dlpack__()))
    assert eventually(lambda: len(mr.freed) == 1)


def test_the_free_follows_while_the_main_thread_is_blocked():
    mr = Recording()

    def drop_and_watch():
        Consumer(mr.allocate(8).__dlpack__()).delete()
        return eventually(lambda: len(mr.freed) == 1)

    assert on_new_thread(drop_and_watch)


@pytest.mark.parametrize("method", ["allocate", "deallocate", "trim", "statistics", "total"])
def test_a_collection_inside_a_resource_that_holds_its_lock(method):
    class Statistics:
        def statistics(self):
            self.locked(collect="statistics")

    class Locking(Statistics, Recording):
        lock, armed = threading.Lock(), False

        def locked(self, collect):
            assert self.lock.acquire(blocking=False), "re-entered with the lock held"
            if self.armed and collect == method:
                gc.collect()
            self.lock.release()

        def allocate(self, size, *, stream=None):
            self.locked(collect="allocate")
            return super().allocate(size, stream=stream)

        def deallocate(self, ptr, size, *, stream=None):
            self.locked(collect="deallocate")
            super().deallocate(ptr, size, stream=stream)

        def trim(self):
            self.locked(collect="trim")

        @property
        def total(self):
            self.locked(collect="total")

    mr = Locking()
    in_a_cycle(mr.allocate(1))
    mr.armed = True
    mr.allocate(2).close(), mr.trim(), mr.statistics(), mr.total
    assert sorted(size for _, size, _ in mr.freed) == [1, 2]


@pytest.mark.parametrize("end", ["close", "collection", "deleter"])
def test_a_raising_deallocate_warns_once(end):
    mr = Raising()
    with pytest.warns(interop.CleanupWarning, match="8 bytes .* raised KeyError") as caught:
        if end == "close":
            mr.allocate(8).close()
        elif end == "collection":
            mr.allocate(8)
        else:
            Consumer(mr.allocate(8).__dlpack__()).delete()
        interop.drain()
    assert len(caught) == len(mr.freed) == 1


def test_cleanup_does_not_raise_even_if_warnings_are_errors(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    with warnings.catch_warnings(action="error"):
        Raising().allocate(8).close()
    assert seen == [interop.CleanupWarning]


def test_a_release_while_an_exception_propagates():
    mr = Recording()
    with pytest.raises(ZeroDivisionError):
        print(mr.allocate(8), mr.allocate(8).__dlpack__(), 1 / 0)
    assert len(mr.freed) == 2


def test_a_resource_in_a_cycle_with_its_buffers():
    log = []

    class Hoarding(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            super().deallocate(ptr, size, stream=stream)
            log.append(size)

        def __del__(self):
            log.append("finalized")

    mr = Hoarding()
    mr.kept = [mr.allocate(8), mr.allocate(8)]
    del mr
    gc.collect()
    assert log == [8, 8, "finalized"] and not gc.garbage


def test_an_owner_in_a_cycle_with_its_buffer():
    class Owner:
        def __init__(self):
            self.memory = np.zeros(8, np.uint8)
            self.buffer = interop.Buffer.from_handle(self.memory.ctypes.data, 8, owner=self)

    alive = weakref.ref(Owner())
    exported = alive().buffer.to_numpy()
    gc.collect()
    assert not alive().buffer.is_closed
    del exported
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("owner_cycle", [False, True])
def test_a_buffer_that_a_finalizer_brings_back_stays_open(owner_cycle):
    class Holder:
        def __del__(self):
            saved.append(self.buffer)

    saved, holder, mr = [], Holder(), Recording()
    holder.buffer, holder.cycle, freed = mr.allocate(8), holder, mr.freed
    if owner_cycle:
        mr.kept = holder.buffer
    del holder, mr
    gc.collect()
    saved[0].fill(3)
    assert saved.pop().to_numpy().tolist() == [3] * 8 and not gc.garbage
    gc.collect()
    assert len(freed) == 1


def test_wrap_keeps_no_type():
    for value in range(3):
        cls = type("Bytes", (bytearray,), {"hoard": np.zeros(8), "dtype": np.dtype("u1")})
        alive = weakref.ref(cls.hoard)
        assert interop.wrap(cls([value])).view(cls).to_numpy().tolist() == [value]
        del cls
        gc.collect()
        assert alive() is None


@pytest.mark.children
def test_a_child_forked_during_another_threads_deferral_frees():
    program = """
        import os, threading, warnings, interop
        from support.resources import Recording
        warnings.simplefilter("ignore", DeprecationWarning)
        inside, finish = threading.Event(), threading.Event()

        def defer():
            with interop.defer_cleanup():
                inside.set(), finish.wait(60)

        threading.Thread(target=defer).start()
        inside.wait(60)
        mr = Recording()
        with interop.defer_cleanup():
            child = os.fork()
            mr.allocate(8).close()
            assert not mr.freed
        if not child:
            mr.allocate(8).close()
            os._exit(len(mr.freed))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(mr.freed))
        finish.set()
    """
    assert process.run(program) == "2 0\n"


def test_defer_cleanup_nests_and_covers_every_thread():
    mr = Recording()
    with interop.defer_cleanup():
        with pytest.raises(KeyError), interop.defer_cleanup():
            mr.allocate(1).close()
            raise KeyError
        on_new_thread(lambda: mr.allocate(2).close())
        interop.drain()
        assert not mr.freed
    assert [size for _, size, _ in mr.freed] == [1, 2]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_long_chain_of_round_trips_unwinds(library):
    export = getattr(interop.Buffer, f"to_{library}")
    pytest.importorskip(library)
    mr = Recording()
    array = mr.allocate(8)
    for _ in range(100_000):
        array = np.from_dlpack(interop.wrap(export(interop.wrap(array))))
    del array
    interop.drain()
    assert len(mr.freed) == 1
