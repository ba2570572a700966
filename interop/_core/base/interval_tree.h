// A set of ranges that finds those that overlap another, in a time that grows with the logarithm of
// their number. It is a treap, whose nodes are the caller's own objects.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

namespace interop {

// [start, end), which is not empty.
struct Interval {
    Interval(uintptr_t start, uintptr_t end) : start(start), end(end) {}
    bool overlaps(const Interval& other) const { return start < other.end && other.start < end; }

    const uintptr_t start, end;

private:
    friend class IntervalTree;
    bool precedes(const Interval& other) const {
        return std::tie(start, end) < std::tie(other.start, other.end);
    }

    Interval *left_ = nullptr, *right_ = nullptr;
    uintptr_t reach_ = end;  // the highest end in this subtree
    uint64_t priority_ = 0;
};

class IntervalTree {
public:
    Interval* find(const Interval& equal) const {
        Interval* node = root_;
        while (node && (node->start != equal.start || node->end != equal.end))
            node = equal.precedes(*node) ? node->left_ : node->right_;
        return node;
    }

    // There is no equal one.
    void insert(Interval& added) {
        random_ = random_ * 6364136223846793005u + 1442695040888963407u;
        added.priority_ = random_;
        Interval** link = &root_;
        for (; *link && (*link)->priority_ > added.priority_; link = &toward(**link, added))
            (*link)->reach_ = std::max((*link)->reach_, added.end);
        split(*link, added, added.left_, added.right_);
        *link = update(&added);
    }

    void erase(Interval& removed) { root_ = without(root_, removed); }

    // Both by rising start.
    template <class Visit>
    void for_each_overlap(const Interval& range, Visit visit) const {
        walk(root_, range, visit);
    }
    template <class Visit>
    void for_each(Visit visit) const {
        for_each_overlap({0, UINTPTR_MAX}, visit);
    }

private:
    static Interval*& toward(Interval& node, const Interval& goal) {
        return goal.precedes(node) ? node.left_ : node.right_;
    }

    static Interval* update(Interval* node) {
        node->reach_ = std::max({node->end, node->left_ ? node->left_->reach_ : 0,
                                 node->right_ ? node->right_->reach_ : 0});
        return node;
    }

    static void split(Interval* node, const Interval& at, Interval*& before, Interval*& after) {
        if (!node) return void(before = after = nullptr);
        if (node->precedes(at)) {
            split(node->right_, at, node->right_, after);
            before = update(node);
        } else {
            split(node->left_, at, before, node->left_);
            after = update(node);
        }
    }

    static Interval* join(Interval* before, Interval* after) {
        if (!before || !after) return before ? before : after;
        if (before->priority_ > after->priority_)
            return before->right_ = join(before->right_, after), update(before);
        return after->left_ = join(before, after->left_), update(after);
    }

    static Interval* without(Interval* node, const Interval& removed) {
        if (node == &removed) return join(node->left_, node->right_);
        Interval*& child = toward(*node, removed);
        child = without(child, removed);
        return node->reach_ > removed.end ? node : update(node);
    }

    template <class Visit>
    static void walk(Interval* node, const Interval& range, Visit& visit) {
        for (; node && node->reach_ > range.start; node = node->right_) {
            walk(node->left_, range, visit);
            if (node->start >= range.end) return;
            if (node->overlaps(range)) visit(*node);
        }
    }

    Interval* root_ = nullptr;
    uint64_t random_ = 1;
};

}  // namespace interop
