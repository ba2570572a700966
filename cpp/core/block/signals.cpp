#include "core/block/signals.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>
#include <unordered_map>

#include "common/observer.h"
#include "core/cuda/side_streams.h"

namespace interop {
namespace {

constexpr uint32_t slots = 16384;
constexpr size_t board_bytes = slots * sizeof(uint32_t);

template <class Result>
Result checked(Result result, Result failure, const char* call) {
    if (result == failure) throw std::system_error(errno, std::generic_category(), call);
    return result;
}

std::shared_ptr<uint32_t> map_board(int descriptor, int access) {
    void* start =
        checked(mmap(nullptr, board_bytes, access, MAP_SHARED, descriptor, 0), MAP_FAILED, "mmap");
    return {static_cast<uint32_t*>(start), [](uint32_t* mapped) { munmap(mapped, board_bytes); }};
}

bool is_given(const uint32_t* counters, Signal signal) {
    return int32_t(__atomic_load_n(counters + signal.slot, __ATOMIC_ACQUIRE) - signal.value) >= 0;
}

// Counters only rise, so a slot may be promised again as soon as its last signal has been given.
// A board is never deleted, and its memory outlives every context.
class Board {
public:
    explicit Board(int descriptor)
        : descriptor(descriptor), counters_(map_board(descriptor, PROT_READ | PROT_WRITE)) {}

    // With the context current. Each has a mapping of its own, which is registered until that
    // context ends.
    CUdeviceptr address_in(const Context& context, Signal signal) {
        Lock lock(mutex_);
        Mapping& mapping = mappings_[&context];
        if (!mapping.on_host) {
            auto on_host = map_board(descriptor, PROT_READ | PROT_WRITE);
            CU(cuMemHostRegister, on_host.get(), board_bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
            mapping.on_host = std::move(on_host);
        }
        if (!mapping.on_device)
            CU(cuMemHostGetDevicePointer, &mapping.on_device, mapping.on_host.get(), 0);
        return mapping.on_device + signal.slot * sizeof(uint32_t);
    }

    Signal promise() {
        Lock lock(mutex_);
        for (uint32_t tries = 0; tries < slots; ++tries) {
            const uint32_t slot = next_++ % slots;
            if (is_given(counters_.get(), {slot, promised_[slot]}))
                return {slot, ++promised_[slot]};
        }
        fail<BufferError>(slots,
                          " shared Buffers are still being written. Wait for some, with sync()");
    }

    void give(Signal signal) {
        __atomic_store_n(counters_.get() + signal.slot, signal.value, __ATOMIC_RELEASE);
    }

    const int descriptor;

private:
    struct Mapping {
        std::shared_ptr<uint32_t> on_host;
        CUdeviceptr on_device = 0;
    };

    const std::shared_ptr<uint32_t> counters_;
    std::mutex mutex_;
    std::unordered_map<const Context*, Mapping> mappings_;
    uint32_t promised_[slots] = {}, next_ = 0;
};

Board& own_board() {
    static Board& board = []() -> Board& {
        const int descriptor =
            checked(memfd_create("interop board", MFD_CLOEXEC), -1, "memfd_create");
        checked(ftruncate(descriptor, board_bytes), -1, "ftruncate");
        return *new Board(descriptor);
    }();
    return board;
}

// Takes over `peer`.
bool comes(const uint32_t* counters, Signal signal, int peer) {
    pollfd hang_up{peer, POLLRDHUP, 0};
    for (long pause = 20'000; !is_given(counters, signal);
         pause = std::min(pause + pause / 8, 1'000'000L)) {
        const timespec timeout{0, pause};
        if (ppoll(&hang_up, 1, &timeout, nullptr) > 0) break;
    }
    close(peer);
    return is_given(counters, signal);
}

}  // namespace

int board_descriptor() { return own_board().descriptor; }

Signal signal_after_writers(Allocation& block) {
    Ref<Stream> stream = block.stream();
    stream->require_usable();
    if (stream->capture()) fail<BufferError>("cannot share memory during a graph capture");
    if (block.has_other_users(Access::write)) stream = side_stream(*block.context, &block);
    block.order(*stream, Access::write);
    ContextScope scope(stream->context);
    RelaxedCapture relaxed;
    Board& board = own_board();
    const Signal signal = board.promise();
    try {
        const CUdeviceptr counter = board.address_in(stream->context, signal);
        CU_BLOCKING(cuStreamWriteValue32, stream->handle, counter, signal.value, 0);
    } catch (...) {
        board.give(signal);
        throw;
    }
    return signal;
}

void await_signal(Allocation& block, Stream& stream, int board, Signal signal, int peer) {
    if (signal.slot >= slots) fail("there is no slot ", signal.slot, " on a board");
    const std::shared_ptr<uint32_t> theirs = map_board(board, PROT_READ);
    if (is_given(theirs.get(), signal))
        return observe(Sight::saw_word, theirs.get() + signal.slot, signal.value);
    ContextScope scope(stream.context);
    RelaxedCapture relaxed;
    block.abandoned = std::make_shared<std::atomic<bool>>(false);
    Board& own = own_board();
    const Signal gate = own.promise();
    int watched = -1;
    try {
        const CUdeviceptr counter = own.address_in(stream.context, gate);
        observe(Sight::relays_word, theirs.get() + signal.slot, signal.value);
        CU_BLOCKING(cuStreamWaitValue32, stream.handle, counter, gate.value,
                    CU_STREAM_WAIT_VALUE_GEQ);
        watched = checked(fcntl(peer, F_DUPFD_CLOEXEC, 0), -1, "fcntl");
        // A native thread, since the one that holds the GIL may be waiting for this very stream.
        std::thread([&own, theirs, signal, gate, watched, abandoned = block.abandoned] {
            if (!comes(theirs.get(), signal, watched)) {
                *abandoned = true;
                report_failure(abandoned_message);
            }
            own.give(gate);
        }).detach();
    } catch (...) {
        if (watched >= 0) close(watched);
        own.give(gate);
        throw;
    }
}

}  // namespace interop
