"""The checker sees the host's accesses to shared memory, and a correct program does not notice."""

import platform
import signal
from pathlib import Path

import pytest
from support import checking, process
from support.checking import verdicts

pytestmark = [
    pytest.mark.children,
    pytest.mark.sim,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the host is not watched here"),
]
RACE = [("host access", "first", "then", True)]
REGISTERED = """\
import mmap
h = np.frombuffer(mmap.mmap(-1, SIZE), "u1")
call("cuMemHostRegister", h.ctypes.data, SIZE, 0)
"""
MEMORY = {"pinned": "h = pinned()\n", "registered": REGISTERED, "managed": "h = managed()\n"}
has_keys = pytest.mark.skipif(
    "ospke" not in Path("/proc/cpuinfo").read_text(), reason="it needs protection keys"
)
MANAGED = pytest.param("managed", marks=has_keys)
DOWNLOAD, UPLOAD = "copy(a, h, x)  # first\n", "copy(a, x, h)  # first\n"
READS = {
    "NumPy": "h[-1]",
    "C": "ctypes.string_at(h.ctypes.data + 5000, 100)",
    "torch": "torch.from_numpy(h).sum()",
    "a system call": "assert open('file', 'wb', 0).write(h) == SIZE",
}
WRITES = {
    "NumPy": "h[:] = 7",
    "C": "ctypes.memset(h.ctypes.data, 7, SIZE)",
    "torch": "torch.from_numpy(h).fill_(7)",
    "a system call": "assert os.readv(os.open('/dev/zero', os.O_RDONLY), [h]) == SIZE",
}


def imports(who):
    return f"import {pytest.importorskip('torch').__name__}\n" if who == "torch" else ""


@pytest.mark.parametrize("memory", ["pinned", "registered", MANAGED])
@pytest.mark.parametrize("who", READS)
@pytest.mark.parametrize(("copy", "accesses"), [(DOWNLOAD, READS), (UPLOAD, WRITES)], ids="rw")
def test_an_access_under_a_copy_is_named_and_its_twin_is_not(memory, who, copy, accesses):
    twin = f"{copy}cuda.sync(a)\n{accesses[who]}\n"
    races, result = verdicts(f"{imports(who)}{MEMORY[memory]}{twin}{copy}{accesses[who]}  # then")
    assert (races, result.unseen) == (RACE, [])
    assert result.findings[0]["later"]["access"] == ("read" if copy == DOWNLOAD else "write")


@pytest.mark.control
def test_control_a_refill_reaches_the_upload_that_was_queued_before_it():
    races, result = verdicts("""
        h, results = pinned(64), [device(), device()]
        with cuda.Latch(a):
            for value, result in enumerate(results):
                h[:] = value  # then
                copy(a, result, h)  # first
        print([int(cuda.fetch(result, 1)[0]) for result in results])
    """)
    assert (races, result.stdout) == (RACE, "[1, 1]\n")
    for text in ("Host access: the host uses", "written by the host", "event.synchronize()"):
        assert text in result.stderr


@pytest.mark.parametrize("memory", ["pinned", MANAGED])
def test_any_thread_may_read_what_is_being_uploaded(memory):
    races, result = verdicts(f"""
        from concurrent.futures import ThreadPoolExecutor
        older = ThreadPoolExecutor(1)
        older.submit(int).result()
        h = {memory}()
        copy(a, x, h)  # first
        h.sum(), h.tobytes(), older.submit(h.sum).result()
        older.submit(lambda: h.fill(1)).result()  # then
    """)
    assert (races, result.unseen) == (RACE, [])


@has_keys
def test_some_calls_are_done_with_managed_memory_when_they_return():
    races, result = verdicts("""
        h = managed()
        call("cuMemsetD8", h.ctypes.data, 1, SIZE), h[0]
        call("cuMemcpyHtoD", h.ctypes.data, bytes(SIZE), SIZE), h[0]
        call("cuMemcpyHtoD", x, h.ctypes.data, SIZE), h.fill(1)
        call("cuMemcpyDtoHAsync", h.ctypes.data, x, SIZE, a), h[0]
        call("cuMemcpyHtoDAsync", x, h.ctypes.data, SIZE, a), h.fill(1)
    """)
    assert (races, result.unseen) == ([], [])


@has_keys
def test_managed_memory_is_cut_into_only_so_many_mappings():
    races, result = verdicts("""
        h = managed(9000 * 4096)
        for page in range(0, 9000, 2):
            fill(a, h.ctypes.data + page * 4096), cuda.sync(a)
        h[:] = 2
    """)
    assert races == [] and "after 4,096 different ranges" in result.unseen[0]


def test_a_wait_for_one_copy_does_not_cover_the_next():
    races, _ = verdicts("""
        h = pinned()
        copy(a, h[:8], x)
        done = record(a)
        copy(a, h[8:16], x)  # first
        call("cuEventSynchronize", done)
        h[:8].tolist()
        h[8]  # then
    """)
    assert races == RACE


BUSY = "h = pinned()\nmine = h[512:1024]\ncopy(a, h[:64], x)  # first\n"
NEIGHBOURS = {
    "stores and loads": "mine[:8] = 5; assert mine[:8].sum() == 40",
    "a file": """
open("file", "wb").write(b"\\3" * 512)
assert open("file", "rb", 0).readinto(mine) == 512 and open("file", "ab", 0).write(mine) == 512
assert os.preadv(os.open("file", os.O_RDONLY), [mine], 512) == 512
mine.tofile("again")""",
    "a socket": """
import socket
left, right = socket.socketpair()
assert left.send(mine) == right.recv_into(mine) == left.sendmsg([mine]) == 512
assert right.recvmsg_into([mine])[0] == 512""",
    "a read that blocks meanwhile": """
import threading
cuda.sync()
out, into = os.pipe()
reader = threading.Thread(target=lambda: print(os.readv(out, [mine])))
reader.start()
while not open(f"/proc/self/task/{reader.native_id}/stat").read().split()[2] == "S": pass
copy(a, h[:64], x)  # first
os.write(into, b"abc"), reader.join()
assert bytes(mine[:3]) == b"abc" """,
    "a later handler for faults": "import faulthandler; faulthandler.enable(); mine[0] = 1",
    "a later handler in Python": "import signal; signal.signal(11, print); mine[0] = 1",
    "a child": """
import subprocess
subprocess.run(["true"], check=True)
if not os.fork(): os._exit(int(h[0]))
assert not os.wait()[1]""",
    "a thread that blocks signals": """
import signal, threading
def work(): signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); mine[0] = 7
thread = threading.Thread(target=work)
thread.start(), thread.join()
assert mine[0] == 7""",
    "calls through ctypes": """
libc, at = ctypes.CDLL("libc.so.6"), ctypes.c_void_p(mine.ctypes.data)
zero = os.open("/dev/zero", 0)
assert libc.read(zero, at, 8) == libc.syscall(0, zero, at, 8) == libc.getrandom(at, 8, 0) == 8""",
    "a library that is loaded late": """
from support import extension
assert extension.host_helpers().read_zeros(ctypes.c_void_p(mine.ctypes.data), 8) == 8""",
    "a handler that jumps out": """
from support import extension
assert extension.host_helpers().survive_faults(3) == 3""",
    "a copy on the host": "copy(b, np.empty(512, 'u1'), mine)",
}


@pytest.mark.parametrize("memory", ["pinned", MANAGED])
@pytest.mark.parametrize("what", NEIGHBOURS)
def test_the_rest_of_a_page_works_as_ever_and_the_copy_is_still_watched(what, memory):
    start = BUSY.replace("pinned", memory)
    races, _ = verdicts(f"{start}{NEIGHBOURS[what]}\ncuda.is_idle(b)\nh[0]  # then")
    assert races == RACE


def test_one_harmless_access_does_not_hide_the_next():
    races, result = verdicts(BUSY + "mine[0], mine[1]\nh[0]  # then")
    assert (races, result.unseen) == (RACE, [])


def test_a_busy_neighbour_gets_the_page_until_the_next_call_and_that_is_owned_up_to():
    races, result = verdicts(BUSY + "for i in range(512): mine[i] = 1\nh[0]")
    assert races == [] and "a pinned page" in result.unseen[0]


RING = """
rows = pinned(8 * 4000).reshape(8, 4000)
done = [record(a) for _ in rows]
def lap(value, waits=True):
    for index, row in enumerate(rows):
        waits and call("cuEventSynchronize", done[index])
        row[:] = value  # then
        copy(a, x, row)  # first
        done[index] = record(a)
def is_protected():
    for span, rights, *_ in map(str.split, open("/proc/self/maps")):
        if int(span.partition("-")[2], 16) > rows[-1].ctypes.data:
            return "w" not in rights
for value in range(12):
    lap(value)
"""


def test_a_correct_ring_with_odd_rows_stops_trapping():
    races, result = verdicts(RING + "assert not is_protected()\ncuda.sync()")
    assert races == [] and not any("ends of a copy" in what for what in result.unseen)


def test_control_a_page_is_protected_until_its_neighbours_have_been_busy():
    assert verdicts(RING.replace("range(12)", "range(1)") + "assert is_protected()")[0] == []


def test_a_race_in_such_a_ring_is_found_by_its_bytes_and_the_next_at_its_line(tmp_path):
    once = checking.simulated(tmp_path, RING + "rows[3, 0] = 99\ncuda.sync()")
    (found,) = once.certain
    assert (found["kind"], found["later"]["site"]) == ("host access", None)
    assert "before the host changes that memory again" in once.stderr
    again = "for value in range(2):\n    rows[3, 0] = 99\n    cuda.sync(), lap(value)"
    races, _ = verdicts(RING + again.replace("99", "99  # late"))
    assert races == [("host access", "first", "late", True)]


def test_bytes_that_the_gpu_changes_in_order_are_no_race():
    program = """
        from interop._check import _engine
        _engine.spare_neighbours()
        h = pinned()[:64]
        with cuda.Latch(a):
            fill(a, x, value=5), copy(a, x + 64, h), copy(a, h, x), copy(a, x + 64, h)
        cuda.sync()
    """
    assert verdicts(program)[0] == []


def test_a_thread_that_lists_libraries_does_not_deadlock_with_a_launch():
    races, _ = verdicts("""
        import faulthandler, threading
        faulthandler.dump_traceback_later(60, exit=True)
        h, is_over = pinned(), False
        visit = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(lambda *_: 0)
        def work():
            while not is_over: ctypes.CDLL(None).dl_iterate_phdr(visit, None)
        thread = threading.Thread(target=work)
        thread.start()
        holding_the_gil = ctypes.PyDLL("libcuda.so.1").cuStreamQuery
        for _ in range(200_000): holding_the_gil(ctypes.c_void_p(a))
        is_over = True
    """)
    assert races == []


def test_no_library_is_left_more_writable_than_it_was(tmp_path):
    program = """
import sys
maps = [line.split() for line in open("/proc/self/maps")]
for part in maps:
    if part[1] == "rw-p" and ("/libc.so" in part[-1] or "libpython" in part[-1]):
        print(part[-1], part[2])"""
    (tmp_path / "plain.py").write_text(program)
    checked = checking.simulated(tmp_path, BUSY + program).stdout
    plain = process.python(tmp_path / "plain.py").stdout
    assert checked and sorted(checked.splitlines()) == sorted(plain.splitlines())


def test_threads_beside_copies():
    races, result = verdicts("""
        import threading
        h, counts = pinned(), []
        def count(place):
            for turn in range(3000):
                ctypes.memset(h.ctypes.data + place, turn % 256, 8)
                assert h[place] == turn % 256
            counts.append(turn)
        threads = [threading.Thread(target=count, args=[512 + 8 * n]) for n in range(3)]
        [thread.start() for thread in threads]
        while any(thread.is_alive() for thread in threads):
            copy(a, h[:64], x), cuda.sync(a), h[0]
        print(counts)
    """)
    assert (races, result.stdout) == ([], "[2999, 2999, 2999]\n")


def test_a_host_function_is_in_its_streams_order():
    races, result = verdicts("""
        h, seen = pinned(), []
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(int(h[0])))
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        with cuda.Latch(a):
            for value in (1, 2):
                fill(a, x, value=value), copy(a, h, x)
                launch(ctypes.c_void_p(a), function, None)
        cuda.sync(a)
        print(seen)
        copy(a, h, x)  # first
        h[0]  # then
    """)
    assert (races, result.stdout) == (RACE, "[1, 2]\n")


def test_memory_that_is_no_longer_pinned_is_left_alone():
    unpin = "call('cuMemHostUnregister', h.ctypes.data)\nh[:] = 1"
    assert verdicts(REGISTERED + DOWNLOAD + unpin)[0] == []


@pytest.mark.parametrize(
    ("crash", "number"),
    [
        ("ctypes.string_at(8)", signal.SIGSEGV),
        ("ctypes.memset(ctypes.cast(ctypes.memset, ctypes.c_void_p), 0, 1)", signal.SIGSEGV),
        ("os.kill(os.getpid(), 5)", signal.SIGTRAP),
    ],
)
@pytest.mark.parametrize("handler", ["", "before", "after"])
def test_a_crash_is_still_a_crash(tmp_path, crash, number, handler):
    enable = "import faulthandler; faulthandler.enable()\n" * (handler == "after")
    variables = {"PYTHONFAULTHANDLER": "1"} if handler == "before" else {}
    result = checking.simulated(tmp_path, BUSY + enable + crash, **variables)
    assert result.status == 128 + number
    assert ("Fatal Python error" in result.stderr) == bool(handler and number == signal.SIGSEGV)


@pytest.mark.parametrize(
    ("program", "note"),
    [
        (
            "while ctypes.CDLL(None).pkey_alloc(0, 0) >= 0: pass\ncopy(a, managed(), x)",
            "for lack of the processor's protection keys",
        ),
        ("opaque('k', 1)(a, pinned().ctypes.data)", "beside a kernel"),
        (
            "h = np.zeros(SIZE + 1, 'u1')[1:]\ncall('cuMemHostRegister', h.ctypes.data, SIZE, 0)\n"
            "copy(a, h, x)",
            "the ends of a copy",
        ),
    ],
)
def test_what_cannot_be_protected_is_listed(program, note):
    (unseen,) = verdicts(program)[1].unseen
    assert note in unseen
