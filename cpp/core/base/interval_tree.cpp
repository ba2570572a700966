#include "core/base/interval_tree.h"

#include <algorithm>
#include <utility>

namespace interop {

int IntervalTree::Node::place_of(const Interval& key) const {
    // Counting, unlike a search, has no branch to guess wrong, and loads every line at once.
    int lower = 0;
    for (int i = 0; i < count; ++i) lower += slots[i].key.start < key.start;
    while (lower < count && !(key < slots[lower].key)) ++lower;
    return lower - 1;
}

IntervalTree::Slot IntervalTree::Node::as_slot() {
    uintptr_t reach = 0;
    for (int i = 0; i < count; ++i) reach = std::max(reach, slots[i].reach);
    return {slots[0].key, reach, this};
}

IntervalTree::Node* IntervalTree::Node::put(int place, const Slot& slot) {
    if (count < capacity) {
        std::copy_backward(slots + place, slots + count, slots + count + 1);
        slots[place] = slot;
        ++count;
        return nullptr;
    }
    // Allocators hand out rising addresses, which would otherwise leave every node half empty.
    const int kept = place == capacity ? capacity : capacity / 2;
    Node* right = new Node{is_leaf, capacity - kept, {}};
    std::copy(slots + kept, slots + capacity, right->slots);
    count = kept;
    if (place < kept) {
        put(place, slot);
    } else {
        right->put(place - kept, slot);
    }
    return right;
}

IntervalTree::Node* IntervalTree::Node::insert(Interval& added) {
    summary.reset();
    const int place = place_of(added);
    if (is_leaf) return put(place + 1, {added, added.end, &added});
    Slot& slot = slots[std::max(place, 0)];
    if (Node* right = slot.child().insert(added)) {
        slot = slot.child().as_slot();
        return put(std::max(place, 0) + 1, right->as_slot());
    }
    if (place < 0) slot.key = added;
    slot.reach = std::max(slot.reach, added.end);
    return nullptr;
}

void IntervalTree::Node::erase(const Interval& removed) noexcept {
    summary.reset();
    Slot* slot = slots + place_of(removed);
    if (!is_leaf) {
        Node& child = slot->child();
        child.erase(removed);
        if (child.count) {
            if (slot->reach == removed.end) slot->reach = child.as_slot().reach;
            return;
        }
        delete &child;
    }
    std::copy(slot + 1, slots + count, slot);
    --count;
}

Interval* IntervalTree::find(const Interval& equal) const {
    for (const Node* node = root_; node;) {
        const int place = node->place_of(equal);
        if (place < 0) break;
        const Slot& slot = node->slots[place];
        if (node->is_leaf) return slot.key == equal ? static_cast<Interval*>(slot.below) : nullptr;
        node = &slot.child();
    }
    return nullptr;
}

void IntervalTree::forget_summaries(const Interval& changed) noexcept {
    if (!has_summaries_) return;
    for (Node* node = root_;; node = &node->slots[node->place_of(changed)].child()) {
        node->summary.reset();
        if (node->is_leaf) return;
    }
}

void IntervalTree::insert(Interval& added) {
    if (!root_) root_ = new Node{true, 0, {}};
    if (Node* right = root_->insert(added))
        root_ = new Node{false, 2, {root_->as_slot(), right->as_slot()}};
}

void IntervalTree::erase(const Interval& removed) noexcept {
    root_->erase(removed);
    while (!root_->is_leaf && root_->count == 1)
        delete std::exchange(root_, &root_->slots[0].child());
    if (root_->is_leaf && !root_->summary) has_summaries_ = false;
}

}  // namespace interop
