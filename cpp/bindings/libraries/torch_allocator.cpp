// The C functions of torch's pluggable allocator. They take only plain types, so nothing here is
// compiled against torch. torch may call them on any thread, with its own locks held.
#include <memory>

#include "core/resources/raw_allocator.h"
#include "core/release/releases.h"
#include "bindings/libraries/libraries.h"
#include "bindings/libraries/torch_statistics.h"
#include "bindings/resources/defaults.h"
#include "bindings/runtime/interrupts.h"

namespace interop {
namespace {

// For each GPU, its resource object. Never dropped: a tensor may need it at any time.
std::atomic<PyObject*> installed[Accounts<int>::max_gpus];
// The resource of the innermost mem_pool() block on this thread.
thread_local PyObject* scoped = nullptr;

Resource& face_of(PyObject* resource) { return *nb::inst_ptr<ResourceBase>(resource)->face; }

Ref<Stream> resolve(CUstream handle, int device) {
    if (Ref<Stream> known =
            Stream::without_keeper(handle, device < 0 ? nullptr : &Context::on(device)))
        return known;
    return Stream::borrow(handle, Stream::context_of(handle));
}

// Python's exceptions must not cross into torch, whose thread may not hold the GIL.
template <class Work>
void in_python(Work work) {
    run_in_interpreter([work] {
        try {
            work();
        } catch (const nb::python_error& error) {
            interrupts::keep(error);
            throw std::runtime_error(repr_of(error.value()));
        }
    });
}

PyObject* resource_on(int device) {
    if (device >= int(std::size(installed))) fail("there is no GPU ", device);
    // Another install() may forget it again at any moment.
    for (;;) {
        if (PyObject* resource = installed[device]) return resource;
        in_python([device] {
            installed[device] = hook(NAME("resource_for_torch"), nb::int_(device)).release().ptr();
        });
    }
}

void* allocate_from(PyObject* resource, size_t size, int device, CUstream handle) {
    const Ref<Stream> stream = resolve(handle, device);
    if (void* pointer = torch_blocks.reuse_in_capture(size, *stream)) return pointer;
    Resource& face = face_of(resource);
    if (!face.needs_interpreter()) {
        const Serving serving(torch_account);
        return torch_blocks.issue(allocate(face, size, stream.get()), *stream);
    }
    // The work may run on another thread, for which the per-thread stream is a different one.
    if (handle == CU_STREAM_PER_THREAD)
        fail("a Python resource cannot serve torch on the per-thread stream");
    auto block = std::make_shared<Ref<Allocation>>();
    in_python([=] {
        ContextScope scope(stream->context);
        *block = allocate_for(torch_account, resource, size, stream->context, stream.get());
    });
    return torch_blocks.issue(std::move(*block), *stream);
}

// torch does not check for null, so this one throws. It becomes a RuntimeError.
void* allocate_installed(size_t size, int device, CUstream stream) {
    if (!size) return nullptr;
    const InForeignHook hook;
    try {
        TorchStatistics::on(device).require_room(size);
        void* pointer = allocate_from(resource_on(device), size, device, stream);
        TorchStatistics::on(device).allocated(size);
        return pointer;
    } catch (const OutOfMemory& error) {
        TorchStatistics::on(device).failed();
        throw std::runtime_error(text("CUDA out of memory. ", error.what()));
    }
}

// Behind a MemPool, null makes torch empty its cache, retry, and raise its own OutOfMemoryError.
void* allocate_scoped(size_t size, int device, CUstream stream) {
    if (!size) return nullptr;
    if (!scoped)
        throw std::runtime_error(
            "this MemPool can grow only inside the mem_pool() block that made it");
    const InForeignHook hook;
    try {
        return allocate_from(scoped, size, device, stream);
    } catch (const OutOfMemory&) {
        return nullptr;
    }
}

void deallocate(void* pointer, size_t, int, CUstream) noexcept {
    if (exiting || forked) return;
    const InForeignHook hook;
    try {
        torch_blocks.take_back(pointer);
    } catch (const std::exception& error) {
        report_failure(error.what());
    }
}

void deallocate_installed(void* pointer, size_t size, int device, CUstream stream) noexcept {
    if (pointer && !forked) TorchStatistics::on(device).freed(size);
    deallocate(pointer, size, device, stream);
}

void record_installed(void* pointer, CUstream stream) {
    const InForeignHook hook;
    torch_blocks.record_stream(pointer, *resolve(stream, -1));
}

void empty_cache() {
    if (exiting || forked) return;
    const InForeignHook hook;
    releases::drain_without_interpreter();
    for (PyObject* resource : installed) {
        if (!resource) continue;
        Resource& face = face_of(resource);
        if (face.needs_interpreter()) {
            in_python([&face] { face.trim(); });
        } else {
            face.trim();
        }
    }
}

template <class Function>
uintptr_t address_of(Function* function) {
    return reinterpret_cast<uintptr_t>(function);
}

}  // namespace

void bind_torch_allocator(nb::module_& module) {
    module.def("torch_hooks", []() -> Any {
        nb::dict addresses;
        addresses["allocate_installed"] = address_of(allocate_installed);
        addresses["allocate_scoped"] = address_of(allocate_scoped);
        addresses["deallocate_installed"] = address_of(deallocate_installed);
        addresses["deallocate"] = address_of(deallocate);
        addresses["record_stream"] = address_of(record_installed);
        addresses["empty_cache"] = address_of(empty_cache);
        return addresses;
    });
    TorchStatistics::bind(module);
    module.def("forget_torch_resources", [] {
        for (auto& resource : installed) resource = nullptr;
    });
    module.def(
        "swap_scoped_resource",
        [](nb::handle resource) -> Any {
            if (!resource.is_none()) to_resource(resource);
            PyObject* outer =
                std::exchange(scoped, resource.is_none() ? nullptr : resource.inc_ref().ptr());
            return outer ? nb::steal(outer) : nb::none();
        },
        "resource"_a.none());
}

}  // namespace interop
