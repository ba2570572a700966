// The little that we use of torch's C++. Nothing is compiled against torch, so each assumption is
// checked when the adapter loads.
#pragma once

#include "bindings/runtime/python.h"

namespace interop {

// c10::DataPtr. The order of its deleter and that one's argument is the standard library's choice.
struct DataPtr {
    // An allocator's own memory is its deleter's argument, and a DLPack tensor's is not.
    bool is_imported() const { return owner[0] != data && owner[1] != data; }

    void* deleter() const { return owner[owner[0] == data]; }

    void* data;
    void* owner[2];
    int64_t device;
};

// The start of c10::StorageImpl.
struct StorageImpl {
    uint32_t uses() const { return __atomic_load_n(&strong_references, __ATOMIC_RELAXED); }

    void* virtual_table;
    uint32_t strong_references, weak_references;
    DataPtr memory;
    int64_t bytes;
};

// torch_storage.cpp. `sample` is a new storage on the host, and `address` names its StorageImpl.
void study_storage(nb::handle sample, nb::handle address);
StorageImpl& impl_of(nb::handle storage);
// Whether torch could resize it, but for our locks. Imported memory cannot be.
bool is_resizable(StorageImpl& storage);
// The storage must outlive the lock.
SizeLock lock_size(StorageImpl& storage, bool is_on_host);

// torch_streams.cpp. Whether record_stream() below can be called.
bool reaches_torch_allocator();
void record_stream(const DataPtr& memory, const Stream& lasting);
void bind_torch_streams(nb::module_& module);

}  // namespace interop
