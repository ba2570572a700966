#include "handover.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <thread>
#include <unordered_map>

namespace interop {
namespace {

class Descriptor {
public:
    explicit Descriptor(int number) : number_(number) {
        if (number < 0) throw std::system_error(errno, std::generic_category(), "no descriptor");
    }
    static Descriptor copy_of(int number) { return Descriptor(fcntl(number, F_DUPFD_CLOEXEC, 0)); }
    Descriptor(Descriptor&& other) noexcept : number_(other.detach()) {}
    ~Descriptor() {
        if (number_ >= 0) close(number_);
    }
    int get() const { return number_; }
    int detach() noexcept { return std::exchange(number_, -1); }

private:
    int number_;
};

// A counter in host memory that a stream can wait for. It only ever rises, so it may be lent again
// before the last stream has seen it. The memory is ours, and so outlives the context.
struct Gate {
    uint32_t* counter;
    CUdeviceptr on_device;
};

std::mutex gates_mutex;
auto& spare_gates = *new std::unordered_map<const Context*, std::vector<Gate>>;

void return_gate(const Context& context, Gate gate) {
    Lock lock(gates_mutex);
    spare_gates[&context].push_back(gate);
}

Gate borrow_gate(const Context& context) {
    {
        Lock lock(gates_mutex);
        if (auto& spare = spare_gates[&context]; !spare.empty()) {
            const Gate gate = spare.back();
            spare.pop_back();
            return gate;
        }
    }
    const size_t bytes = sysconf(_SC_PAGESIZE);
    void* page = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    CUdeviceptr on_device;
    CU(cuMemHostRegister, page, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    CU(cuMemHostGetDevicePointer, &on_device, page, 0);
    auto* counters = static_cast<uint32_t*>(page);
    for (size_t i = 1; i < bytes / sizeof *counters; ++i)
        return_gate(context, {counters + i, on_device + i * sizeof *counters});
    return {counters, on_device};
}

bool signal_comes(const Descriptor signal, const Descriptor peer) {
    pollfd watched[] = {{signal.get(), POLLIN, 0}, {peer.get(), POLLRDHUP, 0}};
    while (::poll(watched, 2, -1) < 0 && errno == EINTR) {
    }
    return ::poll(watched, 1, 0) == 1;
}

}  // namespace

int signal_after_writers(Allocation& block) {
    const Ref<Stream> recorded = block.stream();
    recorded->require_usable();
    if (recorded->capture()) fail<BufferError>("cannot share memory during a graph capture");
    // A stream of its own, so that the producer's waits for nothing.
    const Ref<Stream> side = Stream::create(*block.context);
    block.order(*side, Access::write);
    if (side->is_idle()) return -1;
    Descriptor signal(eventfd(0, EFD_CLOEXEC)), theirs = Descriptor::copy_of(signal.get());
    const CUhostFn raise = [](void* number) {
        const Descriptor own(int(reinterpret_cast<intptr_t>(number)));
        eventfd_write(own.get(), 1);
    };
    ContextScope scope(side->context);
    CU(cuLaunchHostFunc, side->handle, raise, reinterpret_cast<void*>(intptr_t(theirs.get())));
    theirs.detach();
    return signal.detach();
}

void await_signal(Allocation& block, Stream& stream, int signal, int peer) {
    const Context& context = stream.context;
    ContextScope scope(context);
    RelaxedCapture relaxed;
    auto own_signal = Descriptor::copy_of(signal), own_peer = Descriptor::copy_of(peer);
    block.abandoned = std::make_shared<std::atomic<bool>>(false);
    const Gate gate = borrow_gate(context);
    const uint32_t value = *gate.counter + 1;
    const auto open = [&context, gate, value] {
        __atomic_store_n(gate.counter, value, __ATOMIC_RELEASE);
        return_gate(context, gate);
    };
    const auto watch = [open, abandoned = block.abandoned](Descriptor signal, Descriptor peer) {
        if (!signal_comes(std::move(signal), std::move(peer))) {
            *abandoned = true;
            report_failure(abandoned_message);
        }
        open();
    };
    try {
        CU(cuStreamWaitValue32, stream.handle, gate.on_device, value, CU_STREAM_WAIT_VALUE_GEQ);
        // A native thread, since the one that holds the GIL may be waiting for this very stream.
        std::thread(watch, std::move(own_signal), std::move(own_peer)).detach();
    } catch (...) {
        open();
        throw;
    }
}

}  // namespace interop
