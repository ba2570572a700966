// What torch has from our hooks on one GPU, as its own allocator would count it.
#pragma once

#include "bindings/runtime/python.h"

namespace interop {

class TorchStatistics {
public:
    static TorchStatistics& on(int device) {
        static auto* const all = new TorchStatistics[Accounts<int>::max_gpus];
        if (device < 0 || device >= Accounts<int>::max_gpus) fail("there is no GPU ", device);
        return all[device];
    }

    // Other threads may pass the limit together, by one block each.
    void require_room(size_t size) {
        Spin lock(mutex_);
        if (size <= limit_ - std::min(limit_, bytes_.current)) return;
        fail<OutOfMemory>("could not allocate ", format_bytes(size), ": torch has ",
                          format_bytes(bytes_.current), ", and its memory fraction allows ",
                          format_bytes(limit_));
    }
    void allocated(size_t size) {
        Spin lock(mutex_);
        blocks_.add(1), bytes_.add(size);
    }
    void freed(size_t size) {
        Spin lock(mutex_);
        blocks_.remove(1), bytes_.remove(size);
    }
    void failed() { ++failures_; }

    static void bind(nb::module_& module) {
        module.def("torch_statistics", [](int device) -> Any {
            TorchStatistics& self = on(device);
            std::unique_lock lock(self.mutex_);
            const Count blocks = self.blocks_, bytes = self.bytes_;
            lock.unlock();
            return nb::make_tuple(blocks.as_tuple(), bytes.as_tuple(), self.failures_.load());
        });
        module.def("reset_torch_statistics", [](int device, bool peaks) {
            TorchStatistics& self = on(device);
            Spin lock(self.mutex_);
            for (Count* count : {&self.blocks_, &self.bytes_})
                peaks ? count->peak = count->current
                      : count->added = count->removed = self.failures_ = 0;
        });
        module.def("limit_torch", [](int device, size_t bytes) {
            Spin lock(on(device).mutex_);
            on(device).limit_ = bytes;
        });
    }

private:
    struct Count {
        void add(size_t amount) {
            current += amount;
            added += amount;
            peak = std::max(peak, current);
        }
        void remove(size_t amount) {
            current -= amount;
            removed += amount;
        }
        nb::tuple as_tuple() const { return nb::make_tuple(current, peak, added, removed); }

        size_t current = 0, peak = 0, added = 0, removed = 0;
    };

    SpinLock mutex_;
    Count blocks_, bytes_;
    size_t limit_ = ~size_t(0);
    std::atomic<size_t> failures_{0};
};

}  // namespace interop
