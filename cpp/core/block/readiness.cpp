#include "core/block/readiness.h"

#include <memory>

#include "core/base/spin_lock.h"
#include "core/block/history.h"

namespace interop::readiness {
namespace {

struct Record : Interval {
    const Allocation* block;
    std::optional<Layout> elements;  // if there are gaps
    Source source;
    Ready ready;
};
// To be deleted after the lock, since that may end a stream.
using Removed = SmallVector<std::unique_ptr<Record>, 2>;

// Host memory never comes here, so neither does a forked child.
SpinLock mutex;
IntervalTree table;

template <class Visit>
void for_each_on(const Interval& range, Visit visit) {
    table.for_each_overlap(range, [&](const Interval& found) {
        visit(static_cast<Record&>(const_cast<Interval&>(found)));
    });
}

template <class Wanted>
void remove(const Interval& range, Removed& removed, Wanted wanted) {
    for_each_on(range, [&](Record& record) {
        if (wanted(record)) removed.push_back(std::unique_ptr<Record>(&record));
    });
    for (const auto& record : removed) table.erase(*record);
    count -= removed.size();
}

bool are_equal(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

bool covers(const Record& record, const Interval& range, const Layout& layout) {
    if (!record.elements) return record.start <= range.start && range.end <= record.end;
    return record == range && are_equal(record.elements->shape, layout.shape) &&
           are_equal(record.elements->strides, layout.strides);
}

}  // namespace

void begin(const Allocation& block, Bytes bytes, const Layout* layout, Source source, Ready ready) {
    const Interval range = History::range_of(bytes.start, bytes.size);
    auto* record = new Record{range, &block, {}, source, std::move(ready)};
    if (layout && size_t(layout->nbytes()) != bytes.size) record->elements = *layout;
    Removed removed;
    Spin lock(mutex);
    // The program marks bytes again because it has written them again. A copy has ended what it
    // wrote over, and leaves the program's word on the rest of its block.
    remove(range, removed, [&](const Record& other) {
        return source == Source::program || other.source == Source::copy || other == range;
    });
    table.insert(*record);
    ++count;
}

std::optional<Ready> find(Bytes bytes, const Layout& layout) {
    if (!any() || !bytes.size) return {};
    const Interval range = History::range_of(bytes.start, bytes.size);
    std::optional<Ready> found;
    Spin lock(mutex);
    for_each_on(range, [&](const Record& record) {
        if ((!found || record.source == Source::program) && covers(record, range, layout))
            found = record.ready;
    });
    return found;
}

void note_reader(Bytes bytes, Stream& stream) {
    if (!any() || !bytes.size || !is_covered(stream)) return;
    const Interval range = History::range_of(bytes.start, bytes.size);
    Removed removed;
    Spin lock(mutex);
    remove(range, removed, [&](Record& record) {
        Users& readers = record.ready.readers;
        const auto is_known = [&](const User& user) { return user.stream->same_as(stream); };
        if (std::any_of(readers.begin(), readers.end(), is_known)) return false;
        readers.push_back({&stream, Access::read});
        return readers.size() > max_users;
    });
}

void end(Bytes bytes) {
    if (!any() || !bytes.size) return;
    const Interval range = History::range_of(bytes.start, bytes.size);
    Removed removed;
    Spin lock(mutex);
    remove(range, removed, [](const Record&) { return true; });
}

void end_own(const Allocation& block, const Interval& range,
             std::optional<Source> source) noexcept {
    if (!any()) return;
    Removed removed;
    Spin lock(mutex);
    remove(range, removed, [&](const Record& record) {
        return record.block == &block && record.source == source.value_or(record.source);
    });
}

}  // namespace interop::readiness
