// Keeps torch from resizing a storage while it is shared, which would free the memory under the
// other library. torch has a flag for that, which only Tensor.numpy() clears, and for good.
#include <pthread.h>

#include <unordered_map>

#include "bindings/libraries/torch_internals.h"

namespace interop {
namespace {

// Where the Python object has its StorageImpl, in words, and where that has the flag, in bytes.
size_t impl_offset, flag_offset;

struct Locked {
    size_t locks;
    // As they were at the first lock. The uses matter only on the host.
    void* data;
    std::optional<uint32_t> uses;
};

SpinLock mutex;
auto& locked = *new std::unordered_map<StorageImpl*, Locked>;

void unlock_table() { mutex.unlock(); }
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, unlock_table, unlock_table);

uint8_t& resizable_flag(StorageImpl& storage) {
    return reinterpret_cast<uint8_t*>(&storage)[flag_offset];
}

// torch may have wanted the flag cleared meanwhile: for share_memory_(), which brings other memory,
// or for a NumPy array, which has a tensor of its own on the storage.
void unlock(void* address) {
    auto& storage = *static_cast<StorageImpl*>(address);
    Spin lock(mutex);
    const auto entry = locked.find(&storage);
    Locked& before = entry->second;
    if (--before.locks) return;
    if (storage.memory.data == before.data && !(before.uses && storage.uses() > *before.uses))
        resizable_flag(storage) = true;
    locked.erase(entry);
}

}  // namespace

void study_storage(nb::handle sample, nb::handle address) {
    const auto ask = [&](PyObject* method) { return call_method(method, {sample.ptr()}); };
    auto& storage = *static_cast<StorageImpl*>(to_pointer(sample.attr(address), "the storage"));
    void** const words = reinterpret_cast<void**>(sample.ptr());
    const size_t count = Py_TYPE(sample.ptr())->tp_basicsize / sizeof(void*);
    impl_offset = std::find(words, words + count, &storage) - words;
    if (impl_offset < count && storage.uses() == 1 &&
        storage.bytes == to_integer(ask(NAME("nbytes")), "nbytes") &&
        storage.memory.data == to_pointer(ask(NAME("data_ptr")), "data")) {
        for (flag_offset = sizeof(StorageImpl); flag_offset < 72; ++flag_offset) {
            uint8_t& flag = resizable_flag(storage);
            if (flag != 1) continue;
            flag = 0;
            const bool is_found = !truth(ask(NAME("resizable")));
            flag = 1;
            if (is_found) return;
        }
    }
    fail<std::runtime_error>(
        "this torch lays out its storages in a way that interop does not know, so a shared tensor "
        "could be resized under its reader. Upgrade interop");
}

StorageImpl& impl_of(nb::handle storage) {
    return *reinterpret_cast<StorageImpl**>(storage.ptr())[impl_offset];
}

bool is_resizable(StorageImpl& storage) {
    Spin lock(mutex);
    return resizable_flag(storage) || locked.count(&storage);
}

SizeLock lock_size(StorageImpl& storage, bool is_on_host) {
    Spin lock(mutex);
    if (const auto entry = locked.find(&storage); entry != locked.end()) {
        ++entry->second.locks;
    } else if (resizable_flag(storage) && storage.memory.data) {
        const auto uses = is_on_host ? std::optional(storage.uses()) : std::nullopt;
        locked.emplace(&storage, Locked{1, storage.memory.data, uses});
        resizable_flag(storage) = false;
    } else {
        return {nullptr, nullptr};
    }
    return {&storage, unlock};
}

}  // namespace interop
