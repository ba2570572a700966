// Follows memory, events and words that the processes of one check share.
//
// Each process tells the others of its uses of shared memory, and of whatever could order them. A
// race is found by the one whose use is queued later. Processes tell each other things in ways that
// we cannot see, as threads do, so what any host has seen finish counts as finished for them all.
#pragma once

#include "checker/engine/counters.h"
#include "checker/engine/memory.h"
#include "checker/engine/shared_log.h"

namespace check {

// A *token* is a digest of a handle, and so the same in every process that has the handle.
class OtherProcesses {
public:
    OtherProcesses(Order& order, Memory& memory, Counters& counters, Judge& judge, Journal& journal)
        : order_(order), memory_(memory), counters_(counters), judge_(judge), journal_(journal) {}

    // Takes in what the others have done since the last time.
    void catch_up() {
        if (log_.is_open()) log_.read([this](SharedLog::Reader& entry) { take(entry); });
    }
    void restart();

    // `range` is empty for memory that is not mapped here.
    void export_memory(Key token, Range range);
    void import_memory(Key token, Range range);
    void unmap(Range range);
    bool has(uintptr_t address) const {
        const auto found = windows_.upper_bound(address);
        return found != windows_.end() && found->second.range.has(address);
    }

    void export_event(Key token, Key event);
    void import_event(Key token, Key event);
    void note_record(Key event);
    // Before a wait for the event, which another process may have recorded.
    void update(Key event);
    void forget_event(Key event) { tokens_.erase(event); }

    // The address by which Counters is to know a word: the same in all processes, if they share it.
    uintptr_t word_at(uintptr_t address);
    // After a step on such a word.
    void tell(const CounterStep& step, const Order::Stream& stream);
    // After the host has learned more than `before`.
    void tell_finished(const Clock& before);
    bool is_on() const { return log_.is_open(); }

private:
    struct Window {
        Range range;
        Key memory;
    };

    void take(SharedLog::Reader& entry);
    void take_use(SharedLog::Reader& entry);
    void drop_finished();
    void map(Key memory, Range range);
    template <class Visit>
    void for_each_window(Range range, Visit visit);
    void tell(const Window& window, const Use& use, const Clock& clock);
    void weigh(const Window& window, const Use& use, const Clock& clock);

    Order& order_;
    Memory& memory_;
    Counters& counters_;
    Judge& judge_;
    Journal& journal_;
    SharedLog log_{order_, journal_};
    std::map<uintptr_t, Window> windows_;             // by their ends
    std::unordered_map<Key, Key> memories_, tokens_;  // by token, and by event
    std::unordered_map<Key, Clock> records_;
    // The others', by memory. Their ranges count from its start.
    std::unordered_map<Key, std::vector<Use>> uses_;
    size_t additions_ = 0;
};

}  // namespace check
