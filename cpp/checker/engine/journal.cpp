#include "checker/engine/journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "checker/engine/blame.h"

namespace check {
namespace {

std::string json(std::string_view text) {
    std::string quoted = "\"";
    for (const unsigned char letter : text) {
        char escape[8];
        std::snprintf(escape, sizeof escape, "\\u%04x", letter);
        letter < 0x20 || letter == '"' || letter == '\\' ? quoted += escape : quoted += letter;
    }
    return quoted + '"';
}

std::string json(Name name) { return name ? json(*name) : "null"; }
std::string flag(bool value) { return value ? "true" : "false"; }

using Fields = std::initializer_list<std::pair<const char*, std::string>>;

std::string fields(Fields pairs) {
    std::string text;
    for (const auto& [key, value] : pairs) text += ',' + json(key) + ':' + value;
    return text;
}

std::string object(Fields pairs) { return '{' + fields(pairs).substr(1) + '}'; }

std::string json(const Frame* frame) { return std::to_string(reinterpret_cast<uintptr_t>(frame)); }

std::string json(const Site& site) {
    if (!site.own) return "null";
    return object({{"file", json(site.own->file)},
                   {"line", std::to_string(site.own->line)},
                   {"function", json(site.own->function)},
                   {"other_thread", flag(site.borrowed)},
                   {"thread", std::to_string(site.thread)},
                   {"stack", json(site.stack)}});
}

std::string json(const Block& block) {
    return object({{"pool", json(block.pool)},
                   {"address", std::to_string(block.range.begin)},
                   {"bytes", std::to_string(block.range.end - block.range.begin)},
                   {"for_cublas", flag(block.is_for_blas)},
                   {"in_capture", flag(block.in_capture)},
                   {"allocated", json(block.allocated)},
                   {"freed", json(block.freed)}});
}

std::string stream_of(const Use& use) {
    if (use.stream_kind == StreamKind::legacy) return json("default");
    if (use.stream_kind == StreamKind::per_thread) return json("per-thread");
    if (use.stream_kind == StreamKind::host) return json("host");
    char handle[24];
    std::snprintf(handle, sizeof handle, "%#" PRIx64, use.stream);
    return json(handle);
}

std::string json(const Use& use) {
    constexpr const char* effects[] = {"unknown", "read", "write", "allocation"};
    return object({{"site", json(use.site)},
                   {"process", std::to_string(use.process ? use.process : getpid())},
                   {"kernel", json(use.name)},
                   {"operation", json(use.operation)},
                   {"in_graph", flag(use.in_graph)},
                   {"stream", stream_of(use)},
                   {"on_jaxs_stream", flag(use.is_on_jaxs_stream)},
                   {"on_blocks_stream", flag(use.stream && use.handle() == use.block->reused_on)},
                   {"access", json(effects[int(use.effect)])},
                   {"block", json(*use.block)}});
}

std::string json(const Blame& blame) {
    if (!blame.hand_over) return "null";
    const HandOver& hand_over = *blame.hand_over;
    return object({{"site", json(hand_over.site)},
                   {"producer", json(hand_over.producer)},
                   {"protocol", json(hand_over.protocol)},
                   {"consumer", json(hand_over.consumer)},
                   {"after_earlier_use", flag(blame.is_after_earlier_use)},
                   {"on_its_stream", flag(blame.is_on_its_stream)},
                   {"follows_earlier_use", flag(blame.follows_earlier_use)},
                   {"follows_if_all_are_protected", flag(blame.follows_if_all_are_protected)}});
}

// Of a fixed width, so that it can be rewritten in place.
std::string head(uint64_t count) {
    char text[40];
    std::snprintf(text, sizeof text, "{\"count\":%20" PRIu64, count);
    return text;
}

}  // namespace

Journal::~Journal() {
    if (file_ >= 0) close(file_);
}

void Journal::move_to(std::string folder) {
    if (file_ >= 0) close(file_);
    file_ = -1;
    folder_ = std::move(folder);
    process_ = 0;
    work_ = {};
    has_failed_ = folder_.empty();
}

// A forked child starts a file of its own.
void Journal::open_for_this_process() {
    if (process_ == getpid()) return;
    process_ = getpid();
    races_.clear();
    frames_.clear();
    unseen_.clear();
    if (file_ >= 0) close(file_);
    std::string path = folder_ + '/' + std::to_string(process_) + "-XXXXXX";
    file_ = folder_.empty() ? -1 : mkostemp(path.data(), O_CLOEXEC);
    length_ = 0;
    work_ = append(fields({{"kind", json("work")}}));
    work_.count = 0;
    write_count(work_);
}

void Journal::write(std::string_view text, off_t offset) {
    if (has_failed_) return;
    if (file_ >= 0 && pwrite(file_, text.data(), text.size(), offset) == ssize_t(text.size()))
        return;
    has_failed_ = true;
    std::fprintf(stderr, "interop check: process %d cannot write its findings to %s: %s\n",
                 int(process_), folder_.c_str(), std::strerror(errno));
}

Journal::Entry Journal::append(const std::string& fields) {
    const Entry entry{length_, 1};
    const std::string line = head(1) + fields + "}\n";
    write(line, length_);
    length_ += line.size();
    return entry;
}

void Journal::write_count(const Entry& entry) { write(head(entry.count), entry.offset); }

// Stacks share most of their frames, so each is written once, and names its caller.
void Journal::append_frames(const Site& site) {
    constexpr const char* origins[] = {"program", "package", "plumbing"};
    for (const Frame* at = site.stack; at && frames_.insert(at).second; at = at->caller) {
        append(fields({{"kind", json("frame")},
                       {"id", json(at)},
                       {"caller", json(at->caller)},
                       {"file", json(at->file)},
                       {"line", std::to_string(at->line)},
                       {"function", json(at->function)},
                       {"origin", json(origins[int(at->origin)])}}));
    }
}

void Journal::race(Race race, bool certain, const Use& earlier, const Use& later) {
    if (on_race && !earlier.process) on_race(earlier, later);
    open_for_this_process();
    const Stacks stacks{earlier.site.own, earlier.site.stack, later.site.own, later.site.stack};
    Entry& entry = races_[{race, certain, stacks}];
    if (entry.count++) return write_count(entry);
    const Blame blamed = blame(earlier, later);
    if (blamed.hand_over) append_frames(blamed.hand_over->site);
    for (const Use* use : {&earlier, &later}) {
        for (const Site& site : {use->site, use->block->allocated, use->block->freed})
            append_frames(site);
    }
    constexpr const char* kinds[] = {"early reuse", "unordered access", "host access",
                                     "stale graph"};
    entry = append(fields({{"kind", json(kinds[int(race)])},
                           {"certain", flag(certain)},
                           {"earlier", json(earlier)},
                           {"later", json(later)},
                           {"hand_over", json(blamed)}}));
}

void Journal::unseen(Name what, bool is_fault) {
    if (process_ && unseen_.count(what)) return;
    open_for_this_process();
    unseen_[what] = append(
        fields({{"kind", json("unseen")}, {"what", json(what)}, {"is_fault", flag(is_fault)}}));
}

void Journal::count_work() {
    if (!work_.count) open_for_this_process();
    const uint64_t count = ++work_.count;
    if (!(count & (count - 1))) write_count(work_);
}

void Journal::flush() {
    if (process_ != getpid()) return;
    write_count(work_);
    struct stat status;
    if (file_ < 0 || fstat(file_, &status) || status.st_nlink) return;
    process_ = 0;
    unseen(intern("the findings in a journal that was deleted"), true);
}

}  // namespace check
