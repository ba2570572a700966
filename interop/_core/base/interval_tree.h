// A set of ranges that finds those that overlap another.
//
// It is a B+ tree in which each slot knows the highest end below it. A binary tree of 100,000
// ranges costs a dozen cache misses for each look; this one costs one or two.
#pragma once

#include <cstdint>

namespace interop {

// [start, end), which is not empty.
struct Interval {
    bool overlaps(const Interval& other) const { return start < other.end && other.start < end; }
    bool operator==(const Interval& other) const {
        return start == other.start && end == other.end;
    }
    bool operator<(const Interval& other) const {
        return start != other.start ? start < other.start : end < other.end;
    }

    uintptr_t start, end;
};

// The intervals are the caller's objects, and do not change while they are in it.
class IntervalTree {
public:
    Interval* find(const Interval& equal) const;
    // There is no equal one.
    void insert(Interval& added);
    void erase(const Interval& removed) noexcept;

    // Both by rising start.
    template <class Visit>
    void for_each_overlap(const Interval& range, Visit visit) const {
        if (root_) walk(*root_, range, visit);
    }
    template <class Visit>
    void for_each(Visit visit) const {
        for_each_overlap({0, UINTPTR_MAX}, visit);
    }

private:
    struct Node;
    struct Slot {
        Interval key;     // nothing below it is lower
        uintptr_t reach;  // nothing below it ends later
        void* below;      // an Interval in a leaf, and otherwise a Node
        Node& child() const { return *static_cast<Node*>(below); }
    };
    // Nodes split when full and go when empty. They are never merged.
    struct Node {
        static constexpr int capacity = 16;

        // The last slot whose key is not above `key`, or -1.
        int place_of(const Interval& key) const;
        Slot as_slot();
        // Each returns the new right half, if the node had to split.
        Node* put(int place, const Slot& slot);
        Node* insert(Interval& added);
        void erase(const Interval& removed) noexcept;

        bool is_leaf;
        int count = 0;
        Slot slots[capacity];
    };

    template <class Visit>
    static void walk(const Node& node, const Interval& range, Visit& visit) {
        for (int i = 0; i < node.count && node.slots[i].key.start < range.end; ++i) {
            const Slot& slot = node.slots[i];
            if (slot.reach <= range.start) continue;
            node.is_leaf ? visit(*static_cast<const Interval*>(slot.below))
                         : walk(slot.child(), range, visit);
        }
    }

    Node* root_ = nullptr;
};

}  // namespace interop
