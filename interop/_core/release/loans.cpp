#include "_core/release/loans.h"

#include "_core/base/process.h"

namespace interop {

void Loans::add(Key key, const Loan& loan) {
    Ledger& ledger = ledgers_[loan.stream];
    auto [entry, is_new] =
        ledger.arrays.try_emplace(loan.array, Array{{}, key, loan.bytes, !loan.is_witness});
    Array& array = entry->second;
    array.keys.insert(key);
    if (is_new) bytes_ += loan.bytes;
    if (!array.is_stranded) {
        ledger.shared.erase(std::exchange(array.place, key));
        ledger.shared.emplace(key, loan.array);
    } else if (is_new) {
        ledger.stranded.emplace(key, loan.array);
        ledger.stranded_bytes += loan.bytes;
    }
}

void Loans::remove(Key key, const Loan& loan) {
    Ledger& ledger = ledgers_.at(loan.stream);
    Array& array = ledger.arrays.at(loan.array);
    array.keys.erase(key);
    if (!array.keys.empty()) return;
    bytes_ -= array.bytes;
    if (array.is_stranded) ledger.stranded_bytes -= array.bytes;
    (array.is_stranded ? ledger.stranded : ledger.shared).erase(array.place);
    ledger.arrays.erase(loan.array);
    if (ledger.arrays.empty()) ledgers_.erase(loan.stream);
}

Loans::Order::iterator Loans::Ledger::review(Order::iterator entry) {
    Array& array = arrays.at(entry->second);
    const auto next = std::next(entry);
    if (embedder->references(entry->second) > array.keys.size()) return next;
    array.is_stranded = true;
    stranded_bytes += array.bytes;
    stranded.insert(shared.extract(entry));
    return next;
}

Loans::Stranded Loans::stranded_on(uint64_t stream) {
    const auto found = ledgers_.find(stream);
    if (found == ledgers_.end()) return {};
    Ledger& ledger = found->second;
    Order& shared = ledger.shared;
    // A temporary is dropped soon after its release, so the newest come first. The rest take turns.
    constexpr size_t batch = 8;
    const bool has_more = shared.size() > batch;
    for (auto entry = has_more ? std::prev(shared.end(), batch) : shared.begin();
         entry != shared.end();)
        entry = ledger.review(entry);
    if (has_more) {
        auto entry = shared.lower_bound(ledger.next_to_review);
        for (size_t i = 0; i < batch && entry != shared.end(); ++i) entry = ledger.review(entry);
        ledger.next_to_review = entry == shared.end() ? 0 : entry->first;
    }
    if (ledger.stranded.empty()) return {};
    const void* oldest = ledger.stranded.begin()->second;
    const Array& array = ledger.arrays.at(oldest);
    return {ledger.stranded.size(), ledger.stranded_bytes, oldest, array.bytes,
            *array.keys.begin()};
}

bool Loans::is_shared(const Loan& loan) const {
    const auto ledger = ledgers_.find(loan.stream);
    if (ledger == ledgers_.end()) return false;
    const auto array = ledger->second.arrays.find(loan.array);
    return array != ledger->second.arrays.end() && !array->second.is_stranded;
}

}  // namespace interop
