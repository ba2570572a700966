#include "core/cuda/capture_hooks.h"

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
#include <string_view>

#include "core/cuda/capture_notice.h"
#include "core/cuda/fence.h"

namespace interop {
namespace {

// Each of these calls takes the stream first, and at most five more integers or pointers.
using Word = uintptr_t;
using Call = CUresult (*)(CUstream, Word, Word, Word, Word, Word);

enum class Role { begins, ends, destroys };
struct Entry {
    const char* name;
    Role role;
};
constexpr Entry entries[] = {
    {"cuStreamBeginCapture", Role::begins},
    {"cuStreamBeginCapture_ptsz", Role::begins},
    {"cuStreamBeginCapture_v2", Role::begins},
    {"cuStreamBeginCapture_v2_ptsz", Role::begins},
    {"cuStreamBeginCaptureToGraph", Role::begins},
    {"cuStreamBeginCaptureToGraph_ptsz", Role::begins},
    {"cuStreamBeginCaptureToCig", Role::begins},
    {"cuStreamBeginCaptureToCig_ptsz", Role::begins},
    {"cuStreamBeginRecaptureToGraph", Role::begins},
    {"cuStreamBeginRecaptureToGraph_ptsz", Role::begins},
    {"cuStreamEndCapture", Role::ends},
    {"cuStreamEndCapture_ptsz", Role::ends},
    {"cuStreamEndCaptureToCig", Role::ends},
    {"cuStreamEndCaptureToCig_ptsz", Role::ends},
    {"cuStreamDestroy", Role::destroys},
    {"cuStreamDestroy_v2", Role::destroys},
};
constexpr size_t entry_count = std::size(entries);

// The pointer is null for a call that this driver lacks.
struct Hook {
    Call* pointer;
    Call original, ours;
} hooks[entry_count];
std::atomic<bool> is_hooked{false};

// The per-thread stream has one handle, and is another stream on each thread.
using Key = std::pair<CUstream, std::thread::id>;
using Notices = std::map<Key, std::unique_ptr<CaptureNotice>>;
auto& notices = *new Notices;  // under ledger_mutex

// The legacy stream cannot capture, so null can only mean the per-thread one.
Key key_of(CUstream stream) {
    if (stream && stream != CU_STREAM_PER_THREAD) return {stream, {}};
    return {CU_STREAM_PER_THREAD, std::this_thread::get_id()};
}

template <class Original>
CUresult begin(Key key, Original original) {
    // Where a fence blocks, a library's hidden captures must not come to wait for the GPU.
    auto notice = std::make_unique<CaptureNotice>(!fence_blocks());
    const CUresult status = original();
    if (status != CUDA_SUCCESS) return status;
    notice->begun(key.first);
    Lock lock(ledger_mutex);
    notices[key].swap(notice);
    return status;
}

template <class Original>
CUresult end(Key key, Role role, Original original) {
    Notices::node_type notice;
    {
        Lock lock(ledger_mutex);
        notice = notices.extract(key);
    }
    const CUresult status = original();
    if (!notice || status == CUDA_SUCCESS || role == Role::destroys) return status;
    CUstreamCaptureStatus left = CU_STREAM_CAPTURE_STATUS_NONE;
    driver.cuStreamIsCapturing(key.first, &left);
    if (left != CU_STREAM_CAPTURE_STATUS_NONE) {
        Lock lock(ledger_mutex);
        notice = notices.insert(std::move(notice)).node;
    }
    return status;
}

template <size_t index>
CUresult hooked(CUstream stream, Word a, Word b, Word c, Word d, Word e) {
    const auto original = [=] { return hooks[index].original(stream, a, b, c, d, e); };
    if (exiting || forked) return original();
    constexpr Role role = entries[index].role;
    return role == Role::begins ? begin(key_of(stream), original)
                                : end(key_of(stream), role, original);
}

template <size_t... indices>
void make_hooks(std::index_sequence<indices...>) {
    ((hooks[indices].ours = hooked<indices>), ...);
}

// An entry point first compares a word with this constant, to see whether CUDA has shut down. Its
// next step is an indirect call or jump, relative to the instruction pointer.
Call* pointer_behind([[maybe_unused]] const void* entry) {
#ifdef __x86_64__
    using namespace std::string_view_literals;
    const std::string_view code(static_cast<const char*>(entry), 48);
    const size_t check = code.find("\x00\xba\x1c\x32"sv);
    const size_t call = std::min(code.find("\xff\x15"sv, check), code.find("\xff\x25"sv, check));
    if (call > code.size() - 6) return nullptr;
    int32_t distance;
    std::memcpy(&distance, &code[call + 2], sizeof distance);
    auto* pointer = reinterpret_cast<Call*>(const_cast<char*>(code.data()) + call + 6 + distance);
    Dl_info home, found;
    const auto is_at_home = [&](const void* address) {
        return dladdr(address, &found) && found.dli_fbase == home.dli_fbase;
    };
    if (dladdr(entry, &home) && reinterpret_cast<Word>(pointer) % sizeof(Call) == 0 &&
        is_at_home(pointer) && is_at_home(reinterpret_cast<void*>(*pointer)))
        return pointer;
#endif
    return nullptr;
}

}  // namespace

void hook_captures(void* library) noexcept {
    Call* pointers[entry_count] = {};
    for (size_t index = 0; index < entry_count; ++index) {
        const void* entry = dlsym(library, entries[index].name);
        if (entry && !(pointers[index] = pointer_behind(entry))) return;
    }
    make_hooks(std::make_index_sequence<entry_count>());
    // The ends come first, so that no capture is heard to begin and not to end.
    for (size_t index = entry_count; index--;) {
        Hook& hook = hooks[index];
        if (!(hook.pointer = pointers[index])) continue;
        hook.original = *hook.pointer;
        __atomic_store_n(hook.pointer, hook.ours, __ATOMIC_RELEASE);
    }
    is_hooked = true;
}

bool intercepts_every_capture() noexcept {
    return is_hooked && std::all_of(hooks, hooks + entry_count, [](const Hook& hook) {
               return !hook.pointer || __atomic_load_n(hook.pointer, __ATOMIC_RELAXED) == hook.ours;
           });
}

}  // namespace interop
