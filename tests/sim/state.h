// A simulated CUDA driver with two devices, for machines that have none.
//
// Device memory is host memory, and work runs as soon as nothing holds it back, so a test decides
// when work completes by launching the latch kernel, as on a GPU. Vector clocks say whether two
// accesses were *ordered*, so a missing wait is caught even where the timing hid it. Whatever
// would be undefined behaviour or a lost capture on a GPU is logged as a violation.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

// For each stream, the last operation that is known to come before. Sparse: whatever the host has
// seen complete comes before everything, and is left out.
using Clock = std::map<CUstream, uint64_t>;

struct Operation {
    Clock after;
    std::function<bool()> run;  // false while it is not ready to complete
};

// One kernel, copy or memset, which a graph can queue again and again.
struct Work {
    struct Touch {
        uintptr_t address;
        size_t size;
        bool write;
    };
    std::vector<Touch> touches;
    std::function<bool()> run;
    Clock after = {};  // for a graph's node that waits for an event
    bool reaches_any_gpu = false;
};

struct CUuserObject_st {
    std::shared_ptr<void> share;
};

// Only what the race checker asks of one.
struct CUgraphNode_st {
    std::vector<CUgraphNode> after;
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    std::vector<CUstreamBatchMemOpParams> operations = {};
};

struct CUfunc_st {
    std::string name;
    CUmodule module;
    std::vector<std::pair<size_t, size_t>> parameters;  // offset and size
};

struct CUgraph_st {
    std::vector<Work> work;
    std::deque<CUgraphNode_st> nodes;
    std::vector<std::shared_ptr<void>> retained;
};
struct CUgraphExec_st : CUgraph_st {};

struct CaptureSession {
    uint64_t id;
    CUcontext context;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    CUgraph graph;
    CUstream origin;
    std::set<CUstream> members, unjoined = {};
    bool invalidated = false;
};

struct CUstream_st {
    CUcontext context;
    uint64_t id;
    bool blocking, dead = false;
    uint64_t queued = 0, completed = 0, seen_by_host = 0;
    Clock clock = {};
    std::deque<Operation> pending = {};
    CaptureSession* capture = nullptr;
    std::vector<CUgraphNode> leaves = {};  // what its next captured node comes after
};

struct CUevent_st {
    CUcontext context;
    Clock clock = {};
    uint64_t captured_in = 0;
    CUstream recorded_on = nullptr;
    std::vector<CUgraphNode> leaves = {};
    bool dead = false;
};

struct CUctx_st {
    int device;
    uint64_t id = 0;
    int retains = 0;
    bool alive = false;
    CUstream legacy = nullptr;
    // Destroyed streams stay until the host has seen their work complete.
    std::set<CUstream> streams = {};
    std::map<std::thread::id, CUstream> per_thread = {};
    // A green context's handle is the context that it converts to.
    CUcontext primary = nullptr;
    std::set<CUcontext> greens = {};
};

struct CUmemPoolHandle_st {
    int device;
    int file = -1;  // if it can be shared
    size_t next_offset = 0;
    bool exported = false;
    std::set<int> peers = {};
};

struct Block {
    enum Kind { pool, plain, pinned, managed, registered, reserved, imported };
    struct Access {
        CUstream stream;
        uint64_t tick;
        Work::Touch touch;
    };
    ~Block();

    Kind kind;
    int device;
    char* data;
    size_t size;
    bool freed = false;
    std::vector<Access> accesses = {};
    size_t mapped_bytes = size;
    CUmemoryPool source = nullptr;
    size_t offset = 0;  // in its pool's file
};

namespace sim {

constexpr int devices = 2;
constexpr size_t device_bytes = size_t(4) << 30;

inline std::mutex mutex;
inline uint64_t last_id = 0;
inline size_t used[devices];
// What pools have freed, and keep from other allocators until the host has waited for that.
struct Withheld {
    int device;
    size_t size;
    CUstream stream;
    uint64_t tick;
};
inline auto& withheld = *new std::vector<Withheld>;
inline long live_streams = 0, live_events = 0;
inline auto& blocks = *new std::map<uintptr_t, std::shared_ptr<Block>>;
inline auto& captures = *new std::map<uint64_t, CaptureSession>;

// control.cpp. A call's body throws the CUresult that it fails with.
CUresult api(const char* name, const std::function<void()>& body);
void count_call(const std::string& name);
void note_violation(const std::string& what);
[[noreturn]] void violate(const std::string& what, CUresult result);
inline bool initialised = false;
// A machine's quirks, from the environment: SIM_CUDA_NO_POOLS, _NO_PEERS, _12 and _BROKEN.
inline bool has(const std::string& quirk) { return std::getenv(("SIM_CUDA_" + quirk).c_str()); }

// context.cpp
CUcontext current_context();

// stream.cpp
CUstream new_stream(CUcontext context, bool blocking);
CUstream resolve(CUstream handle);

// memory.cpp
int new_file(size_t size);
size_t withheld_on(int device);

// copy_kernels.cpp
void launch_ours(const std::string& name, void* job, unsigned blocks, unsigned shared_bytes,
                 CUstream stream);

// virtual.cpp
long virtual_objects();

// graph.cpp
// For a call that a capture forbids to threads that are not in relaxed mode.
void unsafe_call();
// For a call that involves a whole context, and so conflicts with any capture in it.
void whole_context_call(CUcontext context);
[[noreturn]] void invalidate(CaptureSession& capture, CUresult result);
CaptureSession* blocking_capture(CUcontext context);

// work.cpp
void join(Clock& into, const Clock& other);
// What the next operation on the stream comes after.
Clock position(CUstream stream);
Clock position(CUcontext context);
void enqueue(CUstream stream, const Work& work);
void make_progress();
// Also teaches the host that the work is complete, if it is.
bool observe(const Clock& clock);
void wait_for(const Clock& clock);
std::shared_ptr<Block> block_at(uintptr_t address);

}  // namespace sim

// An entry point that jumps through a pointer, as the real driver's do, and so can be hooked. The
// old driver has none, so that the other way is tested too.
#if defined(__x86_64__) && !defined(SIM_CUDA_12_2)
#define INDIRECT(name, ...)                                                             \
    static CUresult name##_body(__VA_ARGS__);                                           \
    [[gnu::used, gnu::visibility("hidden")]] void* name##_pointer = (void*)name##_body; \
    asm(".pushsection .text; .globl " #name "; .type " #name ", @function; " #name      \
        ":"                                                                             \
        "cmp $0x321cba00, %eax; jmp *" #name "_pointer(%rip); .skip 48; .popsection");  \
    static CUresult name##_body(__VA_ARGS__)
#else
#define INDIRECT(name, ...) CUresult name(__VA_ARGS__)
#endif

#define API(...)                                         \
    {                                                    \
        return sim::api(__func__, [&] { __VA_ARGS__; }); \
    }
