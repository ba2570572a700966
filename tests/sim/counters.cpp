// Streams that write a word of memory, or wait for it to reach a value.
#include "state.h"

using namespace sim;

namespace {

void operate(CUstream stream, CUstreamBatchMemOpType type, CUdeviceptr address, uint32_t value) {
    auto* word = reinterpret_cast<uint32_t*>(address);
    enqueue(stream, {{}, [=] {
        if (type == CU_STREAM_MEM_OP_WRITE_VALUE_32) return __atomic_store_n(word, value, __ATOMIC_RELEASE), true;
        return int32_t(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) >= 0;
    }});
    if (!stream->capture) return;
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
