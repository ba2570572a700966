// A process's findings and blind spots, as lines of JSON. Each goes to disk as it happens, so that
// a process that is killed, or ends in os._exit(), loses none.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <tuple>
#include <unordered_set>

#include "checker/engine/facts.h"

namespace check {

enum class Race { early_reuse, unordered_access, host_access, stale_graph };

class Journal {
public:
    explicit Journal(std::string folder) : folder_(std::move(folder)) {}
    ~Journal();
    Journal(const Journal&) = delete;

    // Starts afresh. With no folder, nothing is written.
    void move_to(std::string folder);
    const std::string& folder() const { return folder_; }
    // A race between the same two stacks is a repeat.
    void race(Race race, bool certain, const Use& earlier, const Use& later);
    // `is_fault` if the checker should have seen it and could not, as when a hook cannot be set.
    void unseen(Name what, bool is_fault = false);
    // Called for every piece of work. It writes seldom, and flush() writes the rest.
    void count_work();
    void flush();

    // Is told of repeats too.
    std::function<void(const Use& earlier, const Use& later)> on_race;

private:
    struct Entry {
        off_t offset;
        uint64_t count;
    };

    void open_for_this_process();
    void append_frames(const Site& site);
    Entry append(const std::string& fields);
    void write_count(const Entry& entry);
    void write(std::string_view text, off_t offset);

    std::string folder_;
    pid_t process_ = 0;
    int file_ = -1;
    off_t length_ = 0;
    bool has_failed_ = false;
    Entry work_{};
    using Stacks = std::array<const Frame*, 4>;
    std::map<std::tuple<Race, bool, Stacks>, Entry> races_;
    std::unordered_set<const Frame*> frames_;
    std::map<Name, Entry> unseen_;
};

}  // namespace check
