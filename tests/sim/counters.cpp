// Streams that write a word of memory, or wait for it to reach a value.
#include <utility>

#include "state.h"

using namespace sim;

namespace {

int unwritten = 0;

// Whoever watches a word need not call the driver, so work must move on by itself meanwhile.
void run_until_written() {
    static bool is_running = false;
    if (!unwritten || std::exchange(is_running, true)) return;
    std::thread([] {
        for (;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
            std::lock_guard lock(mutex);
            make_progress();
            if (!unwritten) return void(is_running = false);
        }
    }).detach();
}

void operate(CUstream stream, CUstreamBatchMemOpType type, CUdeviceptr address, uint32_t value) {
    auto* word = reinterpret_cast<uint32_t*>(address);
    const bool is_write = type == CU_STREAM_MEM_OP_WRITE_VALUE_32, is_queued = !stream->capture;
    const Clock before = is_queued ? position(stream) : Clock();
    unwritten += is_write && is_queued;
    enqueue(stream, {{}, [=] {
        if (!is_write) return int32_t(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) >= 0;
        unwritten -= is_queued;
        observe(before);  // the host can see the word
        return __atomic_store_n(word, value, __ATOMIC_RELEASE), true;
    }});
    if (is_queued) return make_progress(), run_until_written();
    CUstreamBatchMemOpParams operation{};
    operation.waitValue.operation = type;
    operation.waitValue.address = address;
    operation.waitValue.value = value;
    stream->leaves[0]->type = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP;
    stream->leaves[0]->operations = {operation};
}

}  // namespace

extern "C" {

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) API(
    operate(resolve(stream), CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value))

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) API(
    operate(resolve(stream), CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value))

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* all, unsigned) API(
    for (auto* each = all; each != all + count; ++each)
        operate(resolve(stream), each->operation, each->waitValue.address, each->waitValue.value))
}
