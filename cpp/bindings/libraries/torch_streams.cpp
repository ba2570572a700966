// Tensor.record_stream, its operator and autograd all end in one virtual method of torch's CUDA
// allocator, which ignores memory that it did not allocate. We give the allocator a copy of its
// virtual table with that method replaced, and so hear of the streams that use our tensors.
#include <dlfcn.h>
#include <link.h>

#include "bindings/libraries/consumer.h"
#include "bindings/libraries/torch_internals.h"
#include "bindings/protocols/live_tensors.h"

namespace interop {
namespace {

// c10::cuda::CUDAStream. The id of the default stream is 0, and that of a foreign one its handle.
struct TorchStream {
    int8_t device_type, device;
    int64_t id;
};

constexpr int8_t cuda_type = 1;

struct Allocator {
    void** methods;
};
using RecordStream = void (*)(Allocator*, const DataPtr&, TorchStream);

enum class Torch { absent, unpatched, patched } torch = Torch::absent;
std::atomic<Allocator*>* current_allocator;
CUstream (*handle_of)(const TorchStream*);
size_t slot, table_size;
// A virtual table has two words before its methods. Our copy has the original method before those.
constexpr int preamble = 2, original_slot = -preamble - 1;

RecordStream original_of(const Allocator& allocator) {
    return reinterpret_cast<RecordStream>(allocator.methods[original_slot]);
}

Ref<Stream> resolve(const TorchStream& given) {
    const CUstream handle = handle_of(&given);
    if (Ref<Stream> known = Stream::without_keeper(handle, &Context::on(given.device)))
        return known;
    if (given.id == reinterpret_cast<int64_t>(handle))
        return Stream::borrow(handle, Stream::context_of(handle));
    Stream* const pooled = Stream::tie(handle, {}).detach();  // torch never destroys its own
    pooled->make_lasting();
    return pooled;
}

void on_record_stream(Allocator* allocator, const DataPtr& memory, TorchStream stream) {
    if (memory.is_imported() && !exiting && !forked) {
        const InForeignHook hook;
        const auto blocks = live_tensors::blocks_at(memory.data);
        for (const Ref<Allocation>& block : blocks) block->add_user(*resolve(stream), Access::keep);
        if (!blocks.empty()) return;
    }
    original_of (*allocator)(allocator, memory, stream);
}

// The program can change it until torch starts CUDA. This needs the interpreter's lock.
Allocator& hooked_allocator() {
    Allocator& allocator = *current_allocator->load();
    void* const ours = reinterpret_cast<void*>(on_record_stream);
    if (allocator.methods[slot] == ours) return allocator;
    void** const copy = new void*[table_size - original_slot] - original_slot;
    std::copy(allocator.methods - preamble, allocator.methods + table_size, copy - preamble);
    copy[original_slot] = std::exchange(copy[slot], ours);
    __atomic_store_n(&allocator.methods, copy, __ATOMIC_RELEASE);
    return allocator;
}

// The method has the same place in every allocator's table, and the pluggable one shows it.
bool find_allocator() {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    const std::string pluggable = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";
    const auto find = [&](const std::string& name) { return dlsym(library, name.c_str()); };
    void** const table = static_cast<void**>(find("_ZTV" + pluggable + "E"));
    void* const method =
        find("_Z" + pluggable + "12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE");
    current_allocator = static_cast<std::atomic<Allocator*>*>(
        find("_ZN3c104cuda20CUDACachingAllocator9allocatorE"));
    handle_of = reinterpret_cast<decltype(handle_of)>(find("_ZNK3c104cuda10CUDAStream6streamEv"));
    Dl_info where;
    ElfW(Sym)* symbol = nullptr;
    if (!table || !method || !current_allocator || !current_allocator->load() || !handle_of ||
        !dladdr1(table, &where, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT) || !symbol)
        return false;
    const size_t count = symbol->st_size / sizeof(void*) - preamble;
    slot = std::find(table + preamble, table + preamble + count, method) - (table + preamble);
    table_size = 2 * count;  // another allocator may have methods of its own
    return slot < count;
}

// In torch 2.13 the question starts CUDA, and throws where there is no GPU.
bool takes_handles_as_ids() {
    const TorchStream foreign{cuda_type, 0, 4096};
    try {
        return handle_of(&foreign) == reinterpret_cast<CUstream>(foreign.id);
    } catch (const std::exception&) {
        return false;
    }
}

}  // namespace

bool reaches_torch_allocator() {
    if (torch != Torch::patched) return false;
    static const bool takes_ours = takes_handles_as_ids();
    return takes_ours;
}

void record_stream(const DataPtr& memory, const Stream& lasting) {
    const int64_t id =
        lasting.handle == CU_STREAM_LEGACY ? 0 : reinterpret_cast<int64_t>(lasting.handle);
    Allocator& allocator = hooked_allocator();
    blocking([&] {
        original_of(allocator)(&allocator, memory, {cuda_type, int8_t(lasting.context.device), id});
    });
}

void allow_for_new_streams(Allocation& block) {
    if (torch == Torch::patched) hooked_allocator();
    if (torch == Torch::unpatched && block.context)
        block.add_user(*block.context->anyone, Access::keep);
}

void bind_torch_streams(nb::module_& module) {
    module.def(
        "intercept_record_stream",
        [](bool may_hook) {
            torch = may_hook && find_allocator() ? Torch::patched : Torch::unpatched;
            return torch == Torch::patched;
        },
        "may_hook"_a = true,
        "For a CUDA build of torch. False if its record_stream cannot be heard, so that every "
        "DLPack tensor takes the fence.");
}

}  // namespace interop
