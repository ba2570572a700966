// Decides whether two uses that nothing orders are a race, and how sure that is.
#pragma once

#include "checker/engine/journal.h"

namespace check {

// Whether any later race with `earlier` would be one with `later` too, which is ordered after it.
bool supersedes(const Use& later, const Use& earlier);

class Judge {
public:
    Judge(const Order& order, Journal& journal) : order_(order), journal_(journal) {}

    // True if it has reported a certain race.
    bool weigh(const Use& earlier, const Use& later);
    // A race behind a hold is kept back until that ends, since its end may order the two.
    // If we did not see who ended it, as with a kernel or the host, the race is only possible.
    void reconsider(bool saw_who);
    // Reports those that are still kept back, as possible.
    void give_up();

private:
    struct Case {
        Race race;
        bool certain;
        Use earlier, later;
    };

    bool is_held(const Use& use) const { return use.held && order_.is_held(*use.held); }
    bool is_settled(const Case& each, bool saw_who);

    const Order& order_;
    Journal& journal_;
    std::vector<Case> kept_back_;
};

}  // namespace check
