#include "_check/engine/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>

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

std::string json(const Site& site) {
    if (!site.file) return "null";
    return object({{"file", json(site.file)},
                   {"line", std::to_string(site.line)},
                   {"other_thread", flag(site.borrowed)}});
}

std::string json(const Block& block) {
    return object({{"pool", json(block.pool)},
                   {"address", std::to_string(block.range.begin)},
                   {"bytes", std::to_string(block.range.end - block.range.begin)},
                   {"allocated", json(block.allocated)},
                   {"freed", json(block.freed)}});
}

std::string stream_of(const Use& use) {
    if (use.stream_kind == StreamKind::legacy) return json("default");
    if (use.stream_kind == StreamKind::per_thread) return json("per-thread");
    char handle[24];
    std::snprintf(handle, sizeof handle, "%#" PRIx64, use.stream);
    return json(handle);
}

std::string json(const Use& use) {
    constexpr const char* effects[] = {"unknown", "read", "write", "allocation"};
    return object({{"site", json(use.site)},
                   {"kernel", json(use.name)},
                   {"operation", json(use.operation)},
                   {"in_graph", flag(use.in_graph)},
                   {"stream", stream_of(use)},
                   {"access", json(effects[int(use.effect)])},
                   {"block", json(*use.block)}});
}

std::string hand_over_of(const Use& earlier, const Use& later) {
    for (const Use* use : {&earlier, &later}) {
        const auto& all = use->block->hand_overs;
        for (auto each = all.rbegin(); each != all.rend(); ++each) {
            if (!each->range.overlaps(use->range)) continue;
            return object({{"site", json(each->site)},
                           {"producer", json(each->producer)},
                           {"protocol", json(each->protocol)},
                           {"consumer", json(each->consumer)},
                           {"after_earlier_use", flag(each->serial >= earlier.serial)}});
        }
    }
    return "null";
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

// A forked child starts a file of its own.
void Journal::open_for_this_process() {
    if (process_ == getpid()) return;
    process_ = getpid();
    races_.clear(), unseen_.clear();
    if (file_ >= 0) close(file_);
    std::string path = folder_ + '/' + std::to_string(process_) + "-XXXXXX";
    file_ = mkostemp(path.data(), O_CLOEXEC);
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

void Journal::race(Race race, bool certain, const Use& earlier, const Use& later) {
    open_for_this_process();
    Entry& entry = races_[{race, certain, earlier.site.file, earlier.site.line, later.site.file,
                           later.site.line}];
    if (entry.count++) return write_count(entry);
    const char* kind = race == Race::early_reuse ? "early reuse" : "unordered access";
    entry = append(fields({{"kind", json(kind)},
                           {"certain", flag(certain)},
                           {"earlier", json(earlier)},
                           {"later", json(later)},
                           {"hand_over", hand_over_of(earlier, later)}}));
}

void Journal::unseen(Name what) {
    if (process_ && unseen_.count(what)) return;
    open_for_this_process();
    unseen_[what] = append(fields({{"kind", json("unseen")}, {"what", json(what)}}));
}

void Journal::count_work() {
    if (!work_.count) open_for_this_process();
    const uint64_t count = ++work_.count;
    if (!(count & (count - 1))) write_count(work_);
}

void Journal::flush() {
    if (process_ == getpid()) write_count(work_);
}

}  // namespace check
