// A system call on a protected page would fail in place of trapping. So libraries get these in
// place of the C library's, which report the access and open the pages for as long as the call
// takes.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <optional>
#include <utility>

#include "checker/host/host.h"

namespace check {
namespace {

// Where its arguments have the bytes.
enum class Form {
    buffer,
    first,
    vector,
    message,
    stream,
    checked_stream,
    later,  // the kernel uses them after the call, or in a call that we cannot see
};

struct SystemCall {
    const char* name;  // null if programs make it only through syscall()
    Form form;
    Effect effect;
    long number = -1;
};

constexpr Effect fills = Effect::writes, sends = Effect::reads;
constexpr long io_uring_setup = 425;  // which old headers lack
constexpr SystemCall calls[] = {
    {"read", Form::buffer, fills, SYS_read},
    {"write", Form::buffer, sends, SYS_write},
    {"pread", Form::buffer, fills, SYS_pread64},
    {"pwrite", Form::buffer, sends, SYS_pwrite64},
    {"pread64", Form::buffer, fills},
    {"pwrite64", Form::buffer, sends},
    {"recv", Form::buffer, fills},
    {"send", Form::buffer, sends},
    {"recvfrom", Form::buffer, fills, SYS_recvfrom},
    {"sendto", Form::buffer, sends, SYS_sendto},
    {"__read_chk", Form::buffer, fills},
    {"__pread_chk", Form::buffer, fills},
    {"__pread64_chk", Form::buffer, fills},
    {"__recv_chk", Form::buffer, fills},
    {"getrandom", Form::first, fills, SYS_getrandom},
    {"readv", Form::vector, fills, SYS_readv},
    {"writev", Form::vector, sends, SYS_writev},
    {"preadv", Form::vector, fills, SYS_preadv},
    {"pwritev", Form::vector, sends, SYS_pwritev},
    {"preadv2", Form::vector, fills, SYS_preadv2},
    {"pwritev2", Form::vector, sends, SYS_pwritev2},
    {"preadv64", Form::vector, fills},
    {"pwritev64", Form::vector, sends},
    {"preadv64v2", Form::vector, fills},
    {"pwritev64v2", Form::vector, sends},
    {"process_vm_readv", Form::vector, fills, SYS_process_vm_readv},
    {"process_vm_writev", Form::vector, sends, SYS_process_vm_writev},
    {"vmsplice", Form::vector, sends, SYS_vmsplice},
    {"recvmsg", Form::message, fills, SYS_recvmsg},
    {"sendmsg", Form::message, sends, SYS_sendmsg},
    {"fread", Form::stream, fills},
    {"fwrite", Form::stream, sends},
    {"fread_unlocked", Form::stream, fills},
    {"fwrite_unlocked", Form::stream, sends},
    {"__fread_chk", Form::checked_stream, fills},
    {"aio_read", Form::later, fills},
    {"aio_write", Form::later, sends},
    {"aio_read64", Form::later, fills},
    {"aio_write64", Form::later, sends},
    {nullptr, Form::later, fills, SYS_io_submit},
    {nullptr, Form::later, fills, io_uring_setup},
};
constexpr size_t count = std::size(calls);

// Each takes at most six numbers or pointers, which all travel in registers.
using Word = uintptr_t;
using Function = Word(Word, Word, Word, Word, Word, Word);
Function* originals[count];

class Opening {
public:
    Opening(const SystemCall& call, Word first, Word second, Word third, Word fourth)
        : effect_(call.effect) {
        const auto* message = reinterpret_cast<const msghdr*>(second);
        if (call.form == Form::buffer) add(second, third);
        if (call.form == Form::first) add(first, second);
        if (call.form == Form::stream) add(first, second * third);
        if (call.form == Form::checked_stream) add(first, third * fourth);
        if (call.form == Form::later && !Watched::is_held_here) Watched()->pages.spare_neighbours();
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
        Watched()->memory.for_each_block(pages_around(bytes),
                                         [&](Range, const auto&) { is_known = true; });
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
    const Opening opening(calls[index], a, b, c, d);
    return originals[index](a, b, c, d, e, f);
}

long call_by_number(long number, Word a, Word b, Word c, Word d, Word e, Word f) {
    std::optional<Opening> opening;
    for (const SystemCall& call : calls) {
        if (call.number == number && number >= 0) opening.emplace(call, a, b, c, d);
    }
    return syscall(number, a, b, c, d, e, f);
}

template <size_t... index>
constexpr std::array<Function*, count> replacements(std::index_sequence<index...>) {
    return {replacement<index>...};
}

}  // namespace

void add_system_calls(std::vector<Replacement>& all) {
    constexpr auto ours = replacements(std::make_index_sequence<count>());
    for (size_t index = 0; index < count; ++index) {
        const char* name = calls[index].name;
        void* original = name ? dlsym(RTLD_DEFAULT, name) : nullptr;
        originals[index] = reinterpret_cast<Function*>(original);
        if (original) all.push_back({name, original, reinterpret_cast<void*>(ours[index])});
    }
    all.push_back(
        {"syscall", dlsym(RTLD_DEFAULT, "syscall"), reinterpret_cast<void*>(call_by_number)});
}

}  // namespace check
