// C++20's, for vectors and deques.
#pragma once

#include <algorithm>

namespace check {

template <class Vector, class Test>
void erase_if(Vector& all, Test goes) {
    all.erase(std::remove_if(all.begin(), all.end(), goes), all.end());
}

}  // namespace check
