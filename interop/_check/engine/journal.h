// A process's findings and blind spots, as lines of JSON. Each goes to disk as it happens, so that
// a process that is killed, or ends in os._exit(), loses none.
#pragma once

#include <sys/types.h>

#include <map>
#include <tuple>

#include "_check/engine/facts.h"

namespace check {

enum class Race { early_reuse, unordered_access };

class Journal {
public:
    explicit Journal(std::string folder) : folder_(std::move(folder)) {}
    ~Journal();
    Journal(const Journal&) = delete;

    // A race between the same two lines is a repeat.
    void race(Race race, bool certain, const Use& earlier, const Use& later);
    void unseen(Name what);
    // Called for every piece of work. It writes seldom, and flush() writes the rest.
    void count_work();
    void flush();

private:
    struct Entry {
        off_t offset;
        uint64_t count;
    };

    void open_for_this_process();
    Entry append(const std::string& fields);
    void write_count(const Entry& entry);
    void write(std::string_view text, off_t offset);

    const std::string folder_;
    pid_t process_ = 0;
    int file_ = -1;
    off_t length_ = 0;
    bool has_failed_ = false;
    Entry work_{};
    std::map<std::tuple<Race, bool, Name, int, Name, int>, Entry> races_;
    std::map<Name, Entry> unseen_;
};

}  // namespace check
