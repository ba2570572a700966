#include "checker/watch/provoking.h"

#include <sys/mman.h>
#include <unistd.h>

#include <system_error>
#include <thread>

namespace check {
namespace {

constexpr size_t bytes = Gates::capacity * sizeof(Gates::Word);
// They are ours and not the driver's, so that they outlast any context.
Gates::Word* words = nullptr;
Gates* gates = nullptr;  // under Watched

void keep_time() {
    for (;;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
        const Watched lock;
        gates->open_those_due(std::chrono::steady_clock::now());
    }
}

// 0 if the GPU cannot reach it. The first call comes before any stream is held.
CUdeviceptr on_device(Gates::Word* word) {
    static std::once_flag once;
    std::call_once(once, [] {
        DRIVER(cuMemHostRegister, words, bytes,
               CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
        std::thread(keep_time).detach();
    });
    CUdeviceptr address = 0;
    DRIVER(cuMemHostGetDevicePointer, &address, word, 0);
    return address;
}

void require_success(CUresult status) {
    if (!status) return;
    if (is_provoking.exchange(false)) {
        dprintf(STDERR_FILENO, "interop run: no stream can be held, after CUDA error %d\n",
                int(status));
    }
}

}  // namespace

void start_provoking(std::vector<Target> targets) {
    void* made = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    words = static_cast<Gates::Word*>(made);
    const Watched engine;
    gates = new Gates(engine->order, std::move(targets), words);
    engine->journal.on_race = [](const Use& earlier, const Use& later) {
        gates->note_race(earlier, later);
    };
    is_provoking = true;
}

std::vector<Target> finish_provoking() {
    is_provoking = false;
    const Watched lock;
    gates->open_those_due(Gates::Time::max());
    return gates->targets();
}

void before_work(const Call& call, CUstream handle, bool is_awaited) {
    if (!is_provoking) return;
    const Site site = current_site();
    std::vector<Gates::Word*> awaited;
    on_stream(call, handle, [&](Engine& engine, Order::Stream& stream) {
        if (is_awaited) return gates->open_before(engine.order.before_next(stream));
        // Registering our words would end a capture.
        if (!engine.captures) awaited = gates->before_work(stream, site);
    });
    for (Gates::Word* word : awaited) {
        require_success(DRIVER(cuStreamWaitValue32, explicit_handle(call, handle), on_device(word),
                               1, CU_STREAM_WAIT_VALUE_GEQ));
    }
}

void after_work(const Call& call, CUstream handle) {
    if (!is_provoking) return;
    std::vector<Gates::Word*> written;
    on_stream(call, handle, [&](Engine&, auto& stream) { written = gates->after_work(stream); });
    for (Gates::Word* word : written) {
        require_success(
            DRIVER(cuStreamWriteValue32, explicit_handle(call, handle), on_device(word), 1, 0));
    }
}

void before_host_wait(const Clock& awaited) {
    if (!is_provoking) return;
    const Watched lock;
    gates->open_before(awaited);
}

}  // namespace check
