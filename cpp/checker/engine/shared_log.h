// One file, to which every process of a check appends what the others need to know. Each entry is
// one write, so all of them read the same order.
#pragma once

#include <functional>
#include <map>
#include <unordered_set>

#include "checker/engine/journal.h"

namespace check {

// It also puts clocks and lines into terms that all processes share. Another process's stream
// becomes a stream of this one's Order, in a context of its own.
class SharedLog {
public:
    enum Kind : uint64_t { frame, memory, use, event, counter, finished };

    class Entry {
    public:
        Entry(SharedLog& log, Kind kind);
        Entry& operator<<(uint64_t number);
        Entry& operator<<(Name name);
        Entry& operator<<(const Site& site);
        Entry& operator<<(Moment moment);
        // Without what `known` has.
        Entry& add(const Clock& clock, const Clock& known);
        void append();

    private:
        SharedLog& log_;
        std::string bytes_;
    };

    class Reader {
    public:
        Reader(SharedLog& log, std::string_view bytes);
        uint64_t number();
        Name name();
        Site site();
        Moment moment();
        Clock clock();
        // The stream of the moment that was read last. It is null for one of this process.
        Order::Stream* stream = nullptr;

    private:
        SharedLog& log_;
        std::string_view rest_;

    public:
        const int process;
        const Kind kind;
    };

    SharedLog(Order& order, Journal& journal) : order_(order), journal_(journal) {}
    ~SharedLog() { close(); }
    SharedLog(const SharedLog&) = delete;

    // False if there is no check to join.
    bool open();
    bool is_open() const { return file_ >= 0; }
    void close();
    // Calls take(reader) for each new entry of another process.
    void read(const std::function<void(Reader&)>& take);

private:
    struct Lane {
        int process;
        uint32_t lane;
        uint64_t first_tick;  // here, where the lane may have had other streams before
    };

    void append_frames(const Frame* frame);
    void take_frame(Reader& reader);

    Order& order_;
    Journal& journal_;
    int file_ = -1, process_ = 0;
    off_t position_ = 0;
    std::unordered_set<const Frame*> told_;
    std::map<std::pair<int, uint64_t>, const Frame*> frames_;
    std::unordered_map<uint32_t, Lane> lanes_;  // by ours
};

}  // namespace check
