// A system call on a protected page would fail in place of trapping. So libraries get these in
// place of the C library's, which report the access and open the pages for as long as the call
// takes.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <climits>
#include <utility>

#include "_check/host/host.h"

namespace check {
namespace {

// Where its arguments have the bytes.
enum class Form { buffer, vector, message, stream };

struct SystemCall {
    const char* name;
    Form form;
    Effect effect;
};

constexpr Effect fills = Effect::writes, sends = Effect::reads;
constexpr SystemCall calls[] = {
    {"read", Form::buffer, fills},           {"write", Form::buffer, sends},
    {"pread", Form::buffer, fills},          {"pwrite", Form::buffer, sends},
    {"pread64", Form::buffer, fills},        {"pwrite64", Form::buffer, sends},
    {"recv", Form::buffer, fills},           {"send", Form::buffer, sends},
    {"recvfrom", Form::buffer, fills},       {"sendto", Form::buffer, sends},
    {"readv", Form::vector, fills},          {"writev", Form::vector, sends},
    {"preadv", Form::vector, fills},         {"pwritev", Form::vector, sends},
    {"preadv2", Form::vector, fills},        {"pwritev2", Form::vector, sends},
    {"preadv64", Form::vector, fills},       {"pwritev64", Form::vector, sends},
    {"preadv64v2", Form::vector, fills},     {"pwritev64v2", Form::vector, sends},
    {"recvmsg", Form::message, fills},       {"sendmsg", Form::message, sends},
    {"fread", Form::stream, fills},          {"fwrite", Form::stream, sends},
    {"fread_unlocked", Form::stream, fills}, {"fwrite_unlocked", Form::stream, sends},
};
constexpr size_t count = std::size(calls);

// Each takes at most six numbers or pointers, which all travel in registers.
using Word = uintptr_t;
using Function = Word(Word, Word, Word, Word, Word, Word);
std::atomic<Function*> originals[count];

class Opening {
public:
    Opening(const SystemCall& call, Word first, Word second, Word third) : effect_(call.effect) {
        const auto* message = reinterpret_cast<const msghdr*>(second);
        if (call.form == Form::buffer) add(second, third);
        if (call.form == Form::stream) add(first, second * third);
        if (call.form == Form::vector) add(reinterpret_cast<const iovec*>(second), int(third));
        if (call.form == Form::message && message) add(message->msg_iov, message->msg_iovlen);
    }

    ~Opening() {
        const int saved = errno;
        for (const Range pages : opened_) Watched()->pages.close(pages);
        errno = saved;
    }

private:
    void add(const iovec* parts, size_t size) {
        if (!parts || size > IOV_MAX) return;
        for (size_t at = 0; at < size; ++at) add(key_of(parts[at].iov_base), parts[at].iov_len);
    }

    // Even if nothing protects them yet, since another thread may queue a copy meanwhile.
    void add(uintptr_t start, size_t size) {
        const Range bytes{start, start + size};
        if (!may_be_pinned(bytes) || Watched::is_held_here || !Watched::is_on) return;
        bool is_known = false;
        Watched()->memory.for_each_block(bytes, [&](Range, const auto&) { is_known = true; });
        if (!is_known) return;
        const Site site = current_site();
        const Watched engine;
        if (!is_in_driver) engine->touch_from_host(bytes, effect_, site);
        engine->pages.open(opened_.emplace_back(pages_around(bytes)));
    }

    const Effect effect_;
    std::vector<Range> opened_;
};

template <size_t index>
Word replacement(Word a, Word b, Word c, Word d, Word e, Word f) {
    const Opening opening(calls[index], a, b, c);
    return originals[index].load()(a, b, c, d, e, f);
}

template <size_t... index>
constexpr std::array<Function*, count> replacements(std::index_sequence<index...>) {
    return {replacement<index>...};
}

}  // namespace

void* system_call(std::string_view name) {
    for (size_t index = 0; index < count; ++index) {
        if (name != calls[index].name) continue;
        originals[index] = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, calls[index].name));
        constexpr auto all = replacements(std::make_index_sequence<count>());
        return originals[index] ? reinterpret_cast<void*>(all[index]) : nullptr;
    }
    return nullptr;
}

}  // namespace check
