// What the files of this folder share. They turn a running program into calls of the Engine.
#pragma once

#include <cuda.h>

#include <atomic>
#include <mutex>

#include "_check/engine/engine.h"

namespace check {

// The process's engine, locked. Its holder must not call the driver or take the GIL.
class Watched {
public:
    Engine* operator->() const { return engine; }

    static inline Engine* engine = nullptr;
    static inline std::mutex mutex;
    static inline std::atomic<bool> is_on{false};

private:
    const std::lock_guard<std::mutex> lock_{mutex};
};

inline void note_unseen(std::string_view what) {
    const Name name = intern(what);
    Watched()->journal.unseen(name);
}

template <class Handle>
Key key_of(Handle handle) {
    return reinterpret_cast<uintptr_t>(handle);
}

// lines.cpp. The program's line that this thread is running. It needs no GIL.
Site current_site();
// Frames whose files start with these are passed over. Call it before watching.
void set_library_folders(std::vector<std::string> folders);

// cupti.cpp. Throws with the reason if it cannot.
void subscribe(const std::string& library);
bool is_still_subscribed();

// torch_blocks.cpp and torch_operations.cpp. These throw with the reason if they cannot.
void watch_torch_blocks(const std::string& library);
void watch_torch_operations(const std::string& library,
                            std::unordered_map<std::string, uint64_t> written_arguments);
// Between these two, the caller runs torch.add(a, b) and torch.cat([a, b]), from which we learn
// where torch keeps an operation's arguments.
void begin_torch_probe(uintptr_t a, uintptr_t b);
bool end_torch_probe();
// From whichever pool: it may be the result of the operation that this thread is in.
void note_torch_allocation(Range range);

// torch_views.cpp. Has torch tell nobody of these operations. Some must be of those that it passes
// over anyway, and the caller must have seen the flag in its header.
using OperationName = std::pair<std::string, std::string>;
void ignore_torch_operations(const std::string& library, const std::vector<OperationName>& names);
void stop_ignoring_torch_operations();

// The operation of torch's that this thread is in.
struct Operation;
Operation* current_operation();
Name name_of(const Operation& operation);
// The tensor that has this address, as a touch. Its range is empty if there is none.
Touch operand_at(Operation& operation, uintptr_t address);

}  // namespace check
