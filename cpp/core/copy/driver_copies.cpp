#include "core/copy/driver_copies.h"

#include "core/copy/writing.h"

namespace interop {
namespace {

// Only these calls copy a pool's memory between GPUs that are not peers.
void copy_to_peer(const View& to, CUdeviceptr target, const View& from, CUdeviceptr source,
                  const Plan& plan, CUstream stream) {
    const CUcontext into = home_stream(to)->context.whole.handle;
    const CUcontext out_of = home_stream(from)->context.whole.handle;
    if (plan.axes.empty())
        return CU_BLOCKING(cuMemcpyPeerAsync, target, into, source, out_of, plan.run, stream);
    CUDA_MEMCPY3D_PEER rows{};
    rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    rows.srcDevice = source;
    rows.srcContext = out_of;
    rows.srcPitch = plan.rows().from;
    rows.dstDevice = target;
    rows.dstContext = into;
    rows.dstPitch = plan.rows().to;
    rows.WidthInBytes = plan.run;
    rows.Height = rows.srcHeight = rows.dstHeight = plan.rows().length;
    rows.Depth = 1;
    CU_BLOCKING(cuMemcpy3DPeerAsync, &rows, stream);
}

}  // namespace

void queue_rows(char* to, const char* from, int64_t run, Axis rows, CUstream stream) {
    if (rows.length == 1)
        return CU_BLOCKING(cuMemcpyAsync, device_address(to), device_address(from), run, stream);
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = device_address(from);
    copy.srcPitch = rows.from;
    copy.dstDevice = device_address(to);
    copy.dstPitch = rows.to;
    copy.WidthInBytes = run;
    copy.Height = rows.length;
    CU_BLOCKING(cuMemcpy2DAsync, &copy, stream);
}

void queue_by_driver(const View& to, const View& from, const Plan& plan, CUstream stream) {
    const RelaxedCapture relaxed;
    char* const target = to.data + plan.to_offset;
    const char* const source = from.data + plan.from_offset;
    if (is_between_gpus(to, from))
        return copy_to_peer(to, device_address(target), from, device_address(source), plan, stream);
    queue_rows(target, source, plan.run, plan.rows(), stream);
}

}  // namespace interop
