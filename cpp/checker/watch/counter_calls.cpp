// Streams that write a word of memory, or wait for one.
#include "checker/watch/calls.h"

namespace check {
namespace {

CounterStep wait_step(CUdeviceptr address, uint64_t value, bool is_wide, unsigned flags) {
    static_assert(CU_STREAM_WAIT_VALUE_GEQ == 0 && CU_STREAM_WAIT_VALUE_EQ == 1 &&
                  CU_STREAM_WAIT_VALUE_AND == 2 && CU_STREAM_WAIT_VALUE_NOR == 3);
    return {CounterStep::Kind(CounterStep::at_least + (flags & 3)), address, value, is_wide};
}

void run(const Call& call, CUstream handle, const std::vector<CounterStep>& steps) {
    on_stream(call, handle, [&](Engine& engine, Order::Stream& stream) {
        for (const CounterStep& step : steps) engine.run(step, stream);
    });
}

}  // namespace

std::vector<CounterStep> counter_steps(const CUstreamBatchMemOpParams* operations, size_t count) {
    std::vector<CounterStep> steps;
    for (const auto* each = operations; each != operations + count; ++each) {
        const auto& wait = each->waitValue;
        const auto& write = each->writeValue;
        switch (each->operation) {
            case CU_STREAM_MEM_OP_WAIT_VALUE_32:
                steps.push_back(wait_step(wait.address, wait.value, false, wait.flags));
                break;
            case CU_STREAM_MEM_OP_WAIT_VALUE_64:
                steps.push_back(wait_step(wait.address, wait.value64, true, wait.flags));
                break;
            case CU_STREAM_MEM_OP_WRITE_VALUE_32:
                steps.push_back({CounterStep::write, write.address, write.value, false});
                break;
            case CU_STREAM_MEM_OP_WRITE_VALUE_64:
                steps.push_back({CounterStep::write, write.address, write.value64, true});
                break;
            case CU_STREAM_MEM_OP_BARRIER:
            case CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES:
                break;
            default:
                note_unseen("some operations of cuStreamBatchMemOp, such as its reductions");
        }
    }
    return steps;
}

void add_counter_handlers(Handlers& handlers) {
    const auto written = [](const Call& call, CUstream stream, CUdeviceptr address, auto value,
                            unsigned) {
        run(call, stream, {{CounterStep::write, address, value, sizeof value == 8}});
    };
    const auto awaited = [](const Call& call, CUstream stream, CUdeviceptr address, auto value,
                            unsigned flags) {
        const CounterStep own = wait_step(address, value, sizeof value == 8, flags);
        run(call, stream, {std::exchange(relayed_wait, {}).value_or(own)});
    };
    // A host may see the word before the call has returned.
    ON(cuStreamWriteValue32, before, written);
    ON(cuStreamWriteValue64, before, written);
    ON(cuStreamWaitValue32, after_success, awaited);
    ON(cuStreamWaitValue64, after_success, awaited);
    ON(cuStreamBatchMemOp, after_success,
       [](const Call& call, CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations,
          unsigned) { run(call, stream, counter_steps(operations, count)); });
}

}  // namespace check
