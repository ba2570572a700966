"""The checker follows memory that the processes of one run share."""

import textwrap

import pytest
from support import checking
from support.checking import verdicts

pytestmark = pytest.mark.children
RACE = [("unordered access", "first", "then", True)]

# Each side runs its own part, and `turn()` hands over to the other.
BOTH = """
import mmap, multiprocessing, pickle, socket
from multiprocessing import reduction
from cuda.bindings import driver
def turn(given=None):
    pipe.send(given)
    return pipe.recv()
def bytes_of(handle):
    return ctypes.string_at(handle.getPtr(), 64)
def handle_from(kind, data):
    ctypes.memmove((handle := kind()).getPtr(), data, 64)
    return handle
def words_in(file):
    global mapped
    mapped = mmap.mmap(file, 4096)
    address = np.frombuffer(mapped, "u1").ctypes.data
    call("cuMemHostRegister", address, 4096, 2)
    return address
def run_child(theirs):
    global pipe
    pipe = theirs
    child(pipe.recv())
    cuda.sync(), pipe.send(None)
if __name__ == "__main__":
    pipe, theirs = multiprocessing.Pipe()
    other = multiprocessing.get_context("spawn").Process(target=run_child, args=[theirs])
    other.start(), parent(), other.join(), cuda.sync()
    sys.exit(other.exitcode)
"""
VMM = """
AS_FILE = cuda.driver.CUmemAllocationHandleType(1)
def mapping(chunk):
    address = int(call("cuMemAddressReserve", 2 << 20, 0, 0, 0))
    call("cuMemMap", address, 2 << 20, 0, chunk, 0)
    access = driver.CUmemAccessDesc()
    access.location.type, access.flags = 1, 3
    call("cuMemSetAccess", address, 2 << 20, [access], 1)
    return address
def own():
    global chunk
    wanted = driver.CUmemAllocationProp()
    wanted.type, wanted.location.type, wanted.requestedHandleTypes = 1, 1, 1
    return mapping(chunk := call("cuMemCreate", 2 << 20, wanted, 0))
def exported(y):
    return reduction.DupFd(int(call("cuMemExportToShareableHandle", chunk, AS_FILE, 0)))
def opened(handle):
    return mapping(call("cuMemImportFromShareableHandle", handle.detach(), AS_FILE))
"""
WAYS = {
    "the driver's handle": """
own = device
def exported(y):
    return bytes_of(call("cuIpcGetMemHandle", y))
def opened(data):
    return int(call("cuIpcOpenMemHandle", handle_from(driver.CUipcMemHandle, data), 1))
""",
    "a descriptor": VMM,
    "share()": """
def own():
    global buffer, handle
    buffer = interop.DeviceMemoryResource(ipc_enabled=True).allocate(SIZE)
    handle = buffer.share()
    cuda.sync()
    return buffer.handle
def exported(y):
    return handle
def opened(handle):
    global buffer
    (buffer := handle.open()).sync()
    return buffer.handle
""",
}


def between(parent, child, way="the driver's handle"):
    functions = "".join(
        f"def {head}:\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        for head, body in {"parent()": parent, "child(given)": child}.items()
    )
    return verdicts(WAYS[way], functions, BOTH)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wait", ["", "cuda.sync(a)"], ids=["racy", "right"])
def test_a_reader_that_starts_before_the_write_has_ended(way, wait):
    parent = f"y = own()\nfill(a, y)  # first\n{wait}\nturn(exported(y))"
    races, result = between(parent, "copy(b, x, opened(given))  # then", way)
    assert races == ([] if wait else RACE) and not result.unseen
    for finding in result.findings:
        pids = [finding[use]["process"] for use in ("earlier", "later")]
        assert pids[0] != pids[1] and all(f"in process {pid}" in result.stderr for pid in pids)
        assert "stream.synchronize()" in finding["fix"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wait", ["", "cuda.sync(b)"], ids=["racy", "right"])
def test_a_sender_that_refills_under_a_reader(way, wait):
    parent = "y = own()\nturn(exported(y))\nfill(a, y)  # then\nturn()"
    races, _ = between(parent, f"copy(b, x, opened(given))  # first\n{wait}\nturn()", way)
    assert races == ([] if wait else RACE)


def test_other_bytes_and_two_readers_are_no_race():
    parent = "y = own()\nfill(a, y + 64)\ncopy(a, x, y)\nturn(exported(y))"
    assert between(parent, "copy(b, x, opened(given))")[0] == []


def test_a_process_that_has_ended_has_no_work():
    parent = "y = own()\npipe.send(exported(y)), other.join()\nfill(a, y)"
    assert between(parent, "copy(b, x, opened(given))\nos._exit(0)")[0] == []


@pytest.mark.parametrize(
    ("wait", "races"),
    [
        ("call('cuStreamWaitEvent', b, event, 0)", []),
        ("call('cuEventSynchronize', event)", []),
        ("call('cuStreamWaitEvent', a, event, 0)", RACE),
    ],
)
def test_an_event_of_another_process(wait, races):
    parent = """
        y, event = own(), call("cuEventCreate", 6)
        turn([exported(y), bytes_of(call("cuIpcGetEventHandle", event))])
        fill(a, y)  # first
        call("cuEventRecord", event, a), turn()
    """
    child = f"""
        y = opened(given[0])
        event = call("cuIpcOpenEventHandle", handle_from(driver.CUipcEventHandle, given[1]))
        turn(), {wait}
        copy(b, x, y)  # then
    """
    assert between(parent, child)[0] == races


@pytest.mark.parametrize("is_early", [False, True], ids=["after the write", "before it"])
def test_a_word_in_shared_host_memory(is_early):
    parent = """
        y, file = own(), os.memfd_create("words")
        os.ftruncate(file, 4096)
        word = words_in(file)
        turn([exported(y), reduction.DupFd(file)])
        fill(a, y), call("cuStreamWriteValue32", a, word, 1, 0), turn()
    """
    child = f"""
        y, word = opened(given[0]), words_in(given[1].detach())
        {"" if is_early else "turn()"}
        call("cuStreamWaitValue32", b, word, 1, 0), copy(b, x, y)
        {"turn()" if is_early else ""}
        cuda.sync(b), fill(a, y)
    """
    assert between(parent, child)[0] == []


@pytest.mark.parametrize("patience", [0, 1], ids=["finished", "still writing"])
def test_share_orders_the_writes_before_it(patience):
    parent = f"""
        stream = interop.Stream()
        buffer = interop.DeviceMemoryResource(ipc_enabled=True).allocate(SIZE, stream=stream)
        turn(buffer.share())
        cuda.Latch(stream, {patience}), buffer.fill(1), turn(buffer.share())
    """
    child = "(kept := given.open()).sync()\nassert np.array(turn().open(interop.Stream())).all()"
    races, result = between(parent, child)
    assert races == [] and "other processes" not in result.stderr


def test_a_channel_orders_what_its_sender_did_before():
    parent = """
        y, channel, stream = own(), interop.Channel("1MiB"), interop.Stream()
        fill(stream.handle, y)
        channel.send(interop.zeros(8, "uint8", stream=stream))
        turn([exported(y), channel])
    """
    assert between(parent, "given[1].receive('interop')\ncopy(b, x, opened(given[0]))")[0] == []


def test_memory_from_a_process_that_is_not_checked_is_named():
    parent = """
        from interop._check import process
        process.stop()
        turn(exported(own()))
    """
    _, result = between(parent, "fill(b, opened(given))")
    assert result.unseen == ["races with other processes, over memory whose export was not seen"]


def test_it_is_silent_on_a_channel():
    words = "--strict", "--", "-m", "support.channels", "soak", "600", "interop", "numpy"
    result = checking.check(*words, **checking.variables())
    assert "(600, 0, 4)" in result.stdout and not result.findings, result.stderr
    assert "other processes" not in result.stderr
