#include "checker/engine/other_processes.h"

#include "checker/engine/erase_if.h"
#include "checker/engine/mappings.h"

namespace check {
namespace {

constexpr size_t max_uses = 4096;
constexpr uintptr_t is_shared_word = 1ul << 63;

Range moved(Range range, uintptr_t by) { return {range.begin + by, range.end + by}; }

}  // namespace

void OtherProcesses::restart() {
    log_.close();
    memory_.on_use = nullptr;
    windows_.clear(), memories_.clear(), tokens_.clear(), records_.clear(), uses_.clear();
}

template <class Visit>
void OtherProcesses::for_each_window(Range range, Visit visit) {
    for (auto at = windows_.upper_bound(range.begin);
         at != windows_.end() && at->second.range.overlaps(range);)
        visit((at++)->second);
}

// The work that is queued on it already may still be running when the others get it.
void OtherProcesses::map(Key memory, Range range) {
    if (range.begin == range.end) return;
    unmap(range);
    const Window& window = windows_[range.end] = {range, memory};
    memory_.for_each_use(range, [&](const Use& use) {
        if (!order_.has_finished(use.moment)) tell(window, use, use.held ? *use.held : Clock());
    });
    memory_.on_use = [this](const Use& use, const Clock& clock) {
        for_each_window(use.range, [&](const Window& each) {
            tell(each, use, clock);
            catch_up();  // so that of two uses at the same time, one sees the other
            if (is_on()) weigh(each, use, clock);
        });
    };
}

void OtherProcesses::export_memory(Key token, Range range) {
    if (!log_.open()) return;
    const auto found = windows_.find(range.end);
    const bool is_known = found != windows_.end() && found->second.range.begin == range.begin;
    const Key memory = memories_[token] = is_known ? found->second.memory : token;
    (SharedLog::Entry(log_, SharedLog::memory) << token << memory).append();
    if (!is_known) map(memory, range);
}

void OtherProcesses::import_memory(Key token, Range range) {
    log_.open(), catch_up();
    if (const auto found = memories_.find(token); found != memories_.end())
        return map(found->second, range);
    journal_.unseen(intern("races with other processes, over memory whose export was not seen"));
}

void OtherProcesses::unmap(Range range) {
    for_each_window(range, [&](const Window& each) { windows_.erase(uintptr_t(each.range.end)); });
}

void OtherProcesses::tell(const Window& window, const Use& use, const Clock& clock) {
    const Block& block = *use.block;
    const Range range = moved(use.range.within(window.range), -window.range.begin);
    const Range whole = moved(block.range, -window.range.begin);
    SharedLog::Entry entry(log_, SharedLog::use);
    entry << window.memory << range.begin << range.end << uint64_t(use.effect) << use.dense
          << use.sure << use.shift << use.moment << use.stream << uint64_t(use.stream_kind)
          << use.name << use.operation << use.in_graph << use.site << use.is_on_jaxs_stream
          << whole.begin << whole.end << block.pool << block.allocated << block.maybe_divided;
    entry.add(clock, order_.finished()).append();
}

void OtherProcesses::take_use(SharedLog::Reader& entry) {
    std::vector<Use>& uses = uses_[entry.number()];
    Use use{{{entry.number(), entry.number()},
             Effect(entry.number()),
             bool(entry.number()),
             bool(entry.number()),
             entry.number()},
            entry.moment(),
            entry.number(),
            StreamKind(entry.number()),
            entry.name(),
            entry.name(),
            bool(entry.number()),
            entry.site(),
            nullptr,
            false,
            0};
    use.is_on_jaxs_stream = entry.number();
    use.block = std::make_shared<Block>(
        Block{{entry.number(), entry.number()}, entry.name(), entry.site()});
    use.block->maybe_divided = entry.number();
    use.process = entry.process;
    const Order::Stream after{0, 0, StreamKind::non_blocking, use.moment, entry.clock()};
    if (order_.is_held(after.clock)) use.held = order_.follow(after);
    erase_if(uses, [&](const Use& each) {
        const bool is_repeated = each.moment.lane == use.moment.lane && each.effect == use.effect &&
                                 each.moment.tick < use.moment.tick && each.sure <= use.sure &&
                                 each.range.begin == use.range.begin &&
                                 use.range.covers(each.range);
        return is_repeated || order_.has_finished(each.moment);
    });
    if (uses.size() == max_uses) {
        journal_.unseen(
            intern("some older uses of memory on which other processes queued thousands"));
        uses.erase(uses.begin());
    }
    uses.push_back(std::move(use));
}

void OtherProcesses::weigh(const Window& window, const Use& use, const Clock& clock) {
    const auto found = uses_.find(window.memory);
    if (found == uses_.end()) return;
    erase_if(found->second, [&](const Use& theirs) {
        if (order_.has_finished(theirs.moment)) return true;
        const Range range = moved(theirs.range, window.range.begin);
        const bool both_read = theirs.effect == Effect::reads && use.effect == Effect::reads;
        if (both_read || !range.overlaps(use.range) || clock.covers(theirs.moment)) return false;
        if (use.held && use.held->covers(theirs.moment)) return false;
        if (has_ended(theirs.process)) return true;
        Use earlier = theirs;
        earlier.range = range;
        earlier.code = use.code;  // a kernel's handle means nothing in another process
        earlier.block = std::make_shared<Block>(*theirs.block);
        earlier.block->range = moved(theirs.block->range, window.range.begin);
        return judge_.weigh(earlier, use);
    });
}

void OtherProcesses::export_event(Key token, Key event) {
    import_event(token, event);
    note_record(event);
}

void OtherProcesses::import_event(Key token, Key event) {
    if (log_.open()) tokens_[event] = token;
}

void OtherProcesses::note_record(Key event) {
    const auto found = tokens_.find(event);
    if (found == tokens_.end()) return;
    catch_up();
    records_.erase(found->second);
    SharedLog::Entry entry(log_, SharedLog::event);
    (entry << found->second).add(order_.of_event(event), order_.finished()).append();
}

void OtherProcesses::update(Key event) {
    const auto token = tokens_.find(event);
    if (token == tokens_.end()) return;
    catch_up();
    if (const auto record = records_.find(token->second); record != records_.end())
        order_.set_event(event, record->second);
}

uintptr_t OtherProcesses::word_at(uintptr_t address) {
    std::optional<Key> offset;
    for_each_window({address, address + 1},
                    [&](const Window& each) { offset = each.memory - each.range.begin; });
    Block* const block = memory_.block_at(address);
    if (!offset && block && block->host == Host::none) return address;
    if (!offset && block) offset = block->shared_offset;
    if (!offset) {
        const std::optional<SharedMapping> mapping = shared_mapping_at(address);
        const bool is_registered = block && block->host == Host::registered;
        offset = mapping && (mapping->is_named || is_registered) ? mapping->offset : 0;
        if (block) block->shared_offset = offset;
    }
    if (!*offset || !log_.open()) return address;
    catch_up();
    return (address + *offset) | is_shared_word;
}

void OtherProcesses::tell(const CounterStep& step, const Order::Stream& stream) {
    if (!(step.address & is_shared_word)) return;
    SharedLog::Entry entry(log_, SharedLog::counter);
    entry << step.kind << step.address << step.value << step.is_wide;
    (entry.add(stream.clock, order_.finished()) << stream.latest).append();
}

void OtherProcesses::tell_finished(const Clock& before) {
    bool is_news = false;
    order_.finished().for_each([&](Moment moment) { is_news |= !before.covers(moment); });
    if (is_news)
        SharedLog::Entry(log_, SharedLog::finished).add(order_.finished(), before).append();
}

void OtherProcesses::take(SharedLog::Reader& entry) {
    if (entry.kind == SharedLog::use) {
        take_use(entry);
    } else if (entry.kind == SharedLog::memory) {
        Key& memory = memories_[entry.number()];
        memory = entry.number();
    } else if (entry.kind == SharedLog::event) {
        Clock& record = records_[entry.number()];
        record = entry.clock();
    } else if (entry.kind == SharedLog::counter) {
        const CounterStep step{CounterStep::Kind(entry.number()), entry.number(), entry.number(),
                               bool(entry.number())};
        const Clock clock = entry.clock();
        const Moment moment = entry.moment();
        if (!entry.stream) return;
        entry.stream->clock.join(clock);
        entry.stream->latest.tick = moment.tick - 1;  // the step brings it back
        counters_.run(step, *entry.stream);
        judge_.reconsider(true);
    } else {
        order_.learn(entry.clock());
        judge_.reconsider(false);
    }
    if (++additions_ > 1024 + uses_.size() + records_.size()) drop_finished();
}

void OtherProcesses::drop_finished() {
    additions_ = 0;
    for (auto at = uses_.begin(); at != uses_.end();) {
        erase_if(at->second, [&](const Use& use) { return order_.has_finished(use.moment); });
        at = at->second.empty() ? uses_.erase(at) : std::next(at);
    }
    for (auto at = records_.begin(); at != records_.end();) {
        bool is_over = true;
        at->second.for_each([&](Moment moment) { is_over &= order_.has_finished(moment); });
        at = is_over ? records_.erase(at) : std::next(at);
    }
}

}  // namespace check
