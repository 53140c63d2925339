#include "common/bindings.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "expert_cache/expert_cache.h"

using namespace narrowcast;

PYBIND11_MODULE(expert_cache, module) {
  // `state` is the counts, `last_used` and `slot_of`, one after the other.
  module.def("fetch",
             [](Address ids, bool wide, int64_t count, Address state, int experts, int slots, Address errands,
                const std::vector<std::tuple<Address, Address, Address, int64_t>>& given, Address stream) {
               Parts parts{};
               for (const auto& part : given) parts.at[parts.count++] = std::make_from_tuple<Part>(part);
               int64_t* counts = state;
               plan_errands({ids, wide}, count, {counts, counts + 3, counts + 3 + experts, experts, slots},
                            errands, stream);
               run_errands(errands, std::min<int64_t>(count, experts), parts, stream);
             });

  module.def("allocate_pinned", [](size_t bytes) { return uintptr_t(allocate_pinned(bytes)); });
  module.def("free_pinned", [](Address memory) { free_pinned(memory); });
}
