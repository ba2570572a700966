// What processes agree by, in host memory that they share: words, and a lock.
#pragma once

#include <pthread.h>

#include "core/cuda/stream.h"

namespace interop {

// A word that has one value from now on, and is certain to get another later.
class Word {
public:
    Word(uint64_t* address, uint64_t now, uint32_t later);
    ~Word() { write(nullptr); }
    Word(const Word&) = delete;

    // Gives it the later value, once, and never in a forked child. A stream does so after its
    // queued work. It writes only the lower half, and the word's memory must be registered.
    // If that cannot be queued, the word is cleared.
    void write(const Stream* stream);

    uint32_t later;

private:
    uint64_t* address_;
    const uint32_t generation_;
};

// It is recursive, and passes on if its holder dies. So what it guards must be whole at all times.
class SharedLock {
public:
    SharedLock(void* address, bool is_new);
    void lock();
    void unlock() { pthread_mutex_unlock(mutex_); }

private:
    pthread_mutex_t* const mutex_;
};

}  // namespace interop
