// Copies, memsets, and the three kernels of tests/support/kernels.ptx. Other kernels do nothing.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include "state.h"

using namespace sim;

namespace {

char* at(uintptr_t address) { return reinterpret_cast<char*>(address); }

bool is_pinned(uintptr_t address) {
    const auto block = block_at(address);
    return block && (block->kind == Block::pinned || block->kind == Block::registered);
}

// As a GPU does, whatever protection the race checker has given the host's pages.
void move_by_dma(uintptr_t to, uintptr_t from, size_t size) {
    static const bool is_checked = std::getenv("INTEROP_CUPTI");
    if (!is_checked || !(is_pinned(to) || is_pinned(from))) return void(std::memmove(at(to), at(from), size));
    static const int memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);
    std::string bytes(size, 0);
    syscall(SYS_pread64, memory, bytes.data(), size, from);
    syscall(SYS_pwrite64, memory, bytes.data(), size, to);
}

// Pageable memory is read at once, and written before the call returns.
void copy(uintptr_t to, size_t to_pitch, uintptr_t from, size_t from_pitch, size_t width, size_t height,
          CUstream handle, bool is_peer = false) {
    CUstream stream = resolve(handle);
    if (to_pitch < width || from_pitch < width) throw CUDA_ERROR_INVALID_VALUE;
    const size_t to_span = (height - 1) * to_pitch + width, from_span = (height - 1) * from_pitch + width;
    Work work;
    work.reaches_any_gpu = is_peer;
    auto staged = std::make_shared<std::string>();
    if (block_at(from)) {
        work.touches.push_back({from, from_span, false});
    } else {
        from = uintptr_t(staged->assign(at(from), from_span).data());
    }
    const bool pageable_target = !block_at(to);
    if (!pageable_target) work.touches.push_back({to, to_span, true});
    work.run = [=, keep = staged] {
        for (size_t row = 0; row < height; ++row) move_by_dma(to + row * to_pitch, from + row * from_pitch, width);
        return true;
    };
    enqueue(stream, work);
    if (pageable_target) wait_for(position(stream));
}

void require_own(uintptr_t address, CUcontext context) {
    if (!block_at(address) || block_at(address)->device != context->device)
        violate("the memory is not on that context's GPU", CUDA_ERROR_INVALID_VALUE);
}

template <class Unit>
void set(uintptr_t to, size_t pitch, Unit value, size_t width, size_t height, CUstream stream) {
    const size_t row_bytes = width * sizeof value;
    if ((to | pitch) % sizeof value || (height > 1 && pitch < row_bytes)) throw CUDA_ERROR_INVALID_VALUE;
    enqueue(resolve(stream), {{{to, (height - 1) * pitch + row_bytes, true}}, [=] {
                const std::vector<Unit> units(is_pinned(to) ? width : 0, value);
                for (size_t row = 0; row < height; ++row) {
                    if (is_pinned(to)) move_by_dma(to + row * pitch, uintptr_t(units.data()), row_bytes);
                    else std::fill_n(reinterpret_cast<Unit*>(to + row * pitch), width, value);
                }
                return true;
            }});
}

// flags[0] opens it; flags[1] is set if it gave up waiting.
Work latch(uintptr_t address, uint64_t nanoseconds) {
    using namespace std::chrono;
    auto* flags = reinterpret_cast<uint32_t*>(address);
    return {{}, [flags, deadline = steady_clock::now() + duration<uint64_t, std::nano>(nanoseconds)] {
                if (__atomic_load_n(flags, __ATOMIC_ACQUIRE)) return true;
                return steady_clock::now() > deadline && (flags[1] = 1);
            }};
}

void launch(const std::string& name, CUstream stream, void** arguments, unsigned blocks, unsigned shared_bytes) {
    if (resolve(stream)->context != current_context()) violate("wrong context", CUDA_ERROR_INVALID_HANDLE);
    const auto is_ours = [&](const char* family) { return !name.rfind(family, 0); };
    if (is_ours("direct_") || is_ours("fill_") || is_ours("tiled_") || name == "runs") return launch_ours(name, arguments[0], blocks, shared_bytes, resolve(stream));
    const auto argument = [&](int i) { return *static_cast<uint64_t*>(arguments[i]); };
    if (name == "latch") return enqueue(resolve(stream), latch(argument(0), argument(1)));
    if (name != "set_bytes" && name != "copy_bytes") return enqueue(resolve(stream), {{}, [] { return true; }});
    const size_t size = argument(2);
    if (name == "set_bytes") return set<uint8_t>(argument(0), 0, argument(1), size, 1, stream);
    if (!block_at(argument(1))) violate("memory is used after its free", CUDA_ERROR_INVALID_VALUE);
    copy(argument(0), size, argument(1), size, size, 1, stream);
}

}  // namespace

extern "C" {

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned shared_bytes, CUstream stream, void** arguments, void**) API(
    launch(function->name, stream, arguments, blocks, shared_bytes))

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
    API(copy(to, size, from, size, size, 1, stream))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream)
    API(copy(to, size, uintptr_t(from), size, size, 1, stream))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream)
    API(copy(uintptr_t(to), size, from, size, size, 1, stream))
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count, CUmemcpyAttributes*, size_t*,
                            size_t, CUstream stream) API(
    for (size_t i = 0; i < count; ++i) copy(to[i], sizes[i], from[i], sizes[i], sizes[i], 1, stream))
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size)
    API(copy(to, size, uintptr_t(from), size, size, 1, nullptr))
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size)
    API(copy(uintptr_t(to), size, from, size, size, 1, nullptr))
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rows, CUstream stream)
    API(copy(rows->dstDevice, rows->dstPitch, rows->srcDevice, rows->srcPitch, rows->WidthInBytes, rows->Height, stream))

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext into, CUdeviceptr from, CUcontext out_of, size_t size, CUstream stream) API(
    require_own(to, into), require_own(from, out_of);
    copy(to, size, from, size, size, 1, stream, true))
CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER* rows, CUstream stream) API(
    require_own(rows->dstDevice, rows->dstContext), require_own(rows->srcDevice, rows->srcContext);
    if (rows->Depth != 1) throw CUDA_ERROR_NOT_SUPPORTED;
    copy(rows->dstDevice, rows->dstPitch, rows->srcDevice, rows->srcPitch, rows->WidthInBytes, rows->Height, stream, true))

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream)
    API(set(to, 0, value, count, 1, stream))
CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream)
    API(set(to, 0, value, count, 1, stream))
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream)
    API(set(to, 0, value, count, 1, stream))
CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t height, CUstream stream)
    API(set(to, pitch, value, width, height, stream))
CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t height, CUstream stream)
    API(set(to, pitch, value, width, height, stream))
CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t height, CUstream stream)
    API(set(to, pitch, value, width, height, stream))
}
