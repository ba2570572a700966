// A set of ranges that finds those that overlap another.
//
// It is a B+ tree in which each slot knows the highest end below it. A binary tree of 100,000
// ranges costs a dozen cache misses for each look; this one costs one or two.
#pragma once

#include <cstdint>
#include <memory>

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

    // What a caller has worked out about all the intervals below one node.
    struct Summary {
        virtual ~Summary() = default;
    };
    // What summaries say of this interval has changed.
    void forget_summaries(const Interval& changed) noexcept;

    // As for_each_overlap(), but once it has visited many, it passes over the nodes for whose
    // summary `has_news` is false. `S` is a Summary that can add() an Interval, or another `S`.
    template <class S, class HasNews, class Visit>
    void search(const Interval& range, HasNews has_news, Visit visit) {
        int visited = 0;
        const auto count = [&](const Interval& found) {
            ++visited;
            visit(found);
        };
        const auto enter = [&](Node& node) {
            return visited < Node::capacity || has_news(summary_of<S>(node));
        };
        if (root_) walk(*root_, range, enter, count);
    }

    // Both by rising start.
    template <class Visit>
    void for_each_overlap(const Interval& range, Visit visit) const {
        if (root_) walk(*root_, range, [](Node&) { return true; }, visit);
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
        // If it has one, so have all the nodes below it.
        std::unique_ptr<Summary> summary = {};
    };

    template <class Enter, class Visit>
    static void walk(const Node& node, const Interval& range, const Enter& enter, Visit& visit) {
        for (int i = 0; i < node.count && node.slots[i].key.start < range.end; ++i) {
            const Slot& slot = node.slots[i];
            if (slot.reach <= range.start) continue;
            if (node.is_leaf) {
                visit(*static_cast<const Interval*>(slot.below));
            } else if (enter(slot.child())) {
                walk(slot.child(), range, enter, visit);
            }
        }
    }

    template <class S>
    const S& summary_of(Node& node) {
        if (!node.summary) {
            auto made = std::make_unique<S>();
            for (int i = 0; i < node.count; ++i) {
                if (node.is_leaf) {
                    made->add(*static_cast<const Interval*>(node.slots[i].below));
                } else {
                    made->add(summary_of<S>(node.slots[i].child()));
                }
            }
            node.summary = std::move(made);
            has_summaries_ = true;
        }
        return static_cast<const S&>(*node.summary);
    }

    bool has_summaries_ = false;
    Node* root_ = nullptr;
};

}  // namespace interop
