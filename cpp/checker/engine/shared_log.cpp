#include "checker/engine/shared_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

namespace check {
namespace {

constexpr off_t most_bytes = 1 << 30;
constexpr uint64_t no_name = ~0ul;

uint64_t id_of(const Frame* frame) { return reinterpret_cast<uintptr_t>(frame); }

// No handle has its top bit set.
Key key_of(int process, uint32_t lane = ~0u) { return 1ul << 63 | Key(process) << 32 | lane; }

}  // namespace

// It starts with its length, which append() fills in.
SharedLog::Entry::Entry(SharedLog& log, Kind kind) : log_(log) {
    *this << uint64_t(0) << log.process_ << kind;
}

SharedLog::Entry& SharedLog::Entry::operator<<(uint64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
    return *this;
}

SharedLog::Entry& SharedLog::Entry::operator<<(Name name) {
    *this << (name ? name->size() : no_name);
    if (name) bytes_ += *name;
    return *this;
}

SharedLog::Entry& SharedLog::Entry::operator<<(const Site& site) {
    log_.append_frames(site.own), log_.append_frames(site.stack);
    return *this << id_of(site.own) << id_of(site.stack) << site.borrowed << site.thread;
}

SharedLog::Entry& SharedLog::Entry::operator<<(Moment moment) {
    const auto found = log_.lanes_.find(moment.lane);
    if (found == log_.lanes_.end() || moment.tick <= found->second.first_tick)
        return *this << log_.process_ << moment.lane << moment.tick;
    const Lane& theirs = found->second;
    return *this << theirs.process << theirs.lane << moment.tick - theirs.first_tick;
}

SharedLog::Entry& SharedLog::Entry::add(const Clock& clock, const Clock& known) {
    clock.for_each([&](Moment moment) {
        if (!known.covers(moment)) *this << true << moment;
    });
    return *this << false;
}

void SharedLog::Entry::append() {
    const uint64_t size = bytes_.size();
    std::memcpy(bytes_.data(), &size, sizeof size);
    if (!log_.is_open() || write(log_.file_, bytes_.data(), size) == ssize_t(size)) return;
    log_.journal_.unseen(intern("some races with other processes, for lack of disk space"), true);
}

SharedLog::Reader::Reader(SharedLog& log, std::string_view bytes)
    : log_(log), rest_(bytes.substr(sizeof(uint64_t))), process(number()), kind(Kind(number())) {}

uint64_t SharedLog::Reader::number() {
    uint64_t value = 0;
    rest_.remove_prefix(rest_.copy(reinterpret_cast<char*>(&value), sizeof value));
    return value;
}

Name SharedLog::Reader::name() {
    const uint64_t size = number();
    if (size == no_name) return nullptr;
    const std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(text.size());
    return intern(text);
}

Site SharedLog::Reader::site() {
    const auto frame = [&] { return log_.frames_[{process, number()}]; };
    return {frame(), frame(), bool(number()), uint32_t(number())};
}

Moment SharedLog::Reader::moment() {
    const int whose = number();
    const Moment theirs{uint32_t(number()), number()};
    stream = nullptr;
    if (whose == log_.process_) return theirs;
    stream = &log_.order_.open(key_of(whose, theirs.lane), key_of(whose), StreamKind::non_blocking);
    const Moment ours = stream->latest;
    const Lane& lane =
        log_.lanes_.try_emplace(ours.lane, Lane{whose, theirs.lane, ours.tick}).first->second;
    const uint64_t tick = lane.first_tick + theirs.tick;
    stream->latest.tick = std::max(ours.tick, tick);
    return {ours.lane, tick};
}

Clock SharedLog::Reader::clock() {
    Clock made;
    while (number()) made.add(moment());
    return made;
}

void SharedLog::append_frames(const Frame* frame) {
    if (!frame || !told_.insert(frame).second) return;
    append_frames(frame->caller);
    Entry entry(*this, Kind::frame);
    entry << id_of(frame) << id_of(frame->caller) << frame->file << frame->line << frame->function;
    (entry << uint64_t(frame->origin)).append();
}

void SharedLog::take_frame(Reader& reader) {
    const Frame*& made = frames_[{reader.process, reader.number()}];
    made = new Frame{frames_[{reader.process, reader.number()}], reader.name(),
                     int(reader.number()), reader.name(), Origin(reader.number())};
}

bool SharedLog::open() {
    if (is_open() || position_ || journal_.folder().empty()) return is_open();
    const std::string path = journal_.folder() + "/.shared";
    file_ = ::open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    process_ = getpid();
    if (!is_open()) journal_.unseen(intern("races with other processes, for lack of a file"), true);
    return is_open();
}

void SharedLog::close() {
    if (is_open()) ::close(file_);
    file_ = -1;
    position_ = 0;
    told_.clear(), frames_.clear(), lanes_.clear();
}

void SharedLog::read(const std::function<void(Reader&)>& take) {
    const off_t end = is_open() ? lseek(file_, 0, SEEK_END) : 0;
    for (std::string bytes; position_ < end;) {
        bytes.resize(std::min<off_t>(end - position_, 1 << 20));
        bytes.resize(std::max<ssize_t>(pread(file_, bytes.data(), bytes.size(), position_), 0));
        std::string_view rest = bytes;
        for (uint64_t size; rest.copy(reinterpret_cast<char*>(&size), sizeof size) == sizeof size &&
                            size >= 3 * sizeof size && size <= rest.size();) {
            Reader reader(*this, rest.substr(0, size));
            rest.remove_prefix(size);
            position_ += size;
            if (reader.process == process_) continue;
            reader.kind == Kind::frame ? take_frame(reader) : take(reader);
        }
        if (rest.size() == bytes.size()) break;  // an entry is still being written
    }
    if (position_ < most_bytes || !is_open()) return;
    ::close(std::exchange(file_, -1));
    journal_.unseen(
        intern("races with other processes, after millions of uses of what they share"));
}

}  // namespace check
