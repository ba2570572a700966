#include "core/block/words.h"

#include <cerrno>
#include <system_error>
#include <utility>

namespace interop {
namespace {

uint32_t forks = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

Word::Word(uint64_t* address, uint64_t now, uint32_t later)
    : later(later), address_(address), generation_(forks) {
    __atomic_store_n(address, now, __ATOMIC_RELEASE);
}

void Word::write(const Stream* stream) {
    if (!address_ || generation_ != forks) return;
    if (!stream) return __atomic_store_n(std::exchange(address_, nullptr), later, __ATOMIC_RELEASE);
    uint64_t* const address = std::exchange(address_, nullptr);
    try {
        const ContextScope scope(stream->context);
        const RelaxedCapture relaxed;
        CUdeviceptr on_gpu;
        CU(cuMemHostGetDevicePointer, &on_gpu, address, 0);
        CU_BLOCKING(cuStreamWriteValue32, stream->handle, on_gpu, later, 0);
    } catch (...) {
        __atomic_store_n(address, 0, __ATOMIC_RELEASE);
        throw;
    }
}

SharedLock::SharedLock(void* address, bool is_new)
    : mutex_(static_cast<pthread_mutex_t*>(address)) {
    if (!is_new) return;
    pthread_mutexattr_t options;
    pthread_mutexattr_init(&options);
    pthread_mutexattr_setpshared(&options, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&options, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_settype(&options, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(mutex_, &options);
}

void SharedLock::lock() {
    int status = pthread_mutex_trylock(mutex_);
    if (status == EBUSY) {
        const Unlocked unlocked;
        // It is held for microseconds, and to sleep and be woken takes longer than that.
        for (int tries = 0; status == EBUSY && tries < 2000; ++tries)
            status = pthread_mutex_trylock(mutex_);
        if (status == EBUSY) status = pthread_mutex_lock(mutex_);
    }
    if (status == EOWNERDEAD) status = pthread_mutex_consistent(mutex_);
    if (status) throw std::system_error(status, std::generic_category(), "pthread_mutex_lock");
}

}  // namespace interop
