#include "common/bindings.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "expert_cache/expert_cache.h"

using namespace narrowcast;

PYBIND11_MODULE(expert_cache, module) {
  // `state` is the counts, `last_used` and `slot_of`, one after the other.
  module.def("fetch",
             [](Address ids, bool wide, int64_t count, Address state, int experts, int slots, Address fetches,
                const std::vector<std::tuple<Address, Address, Address, int64_t>>& given, Address stream) {
               ExpertTensors tensors{};
               for (const auto& tensor : given)
                 tensors.at[tensors.count++] = std::make_from_tuple<ExpertTensor>(tensor);
               int64_t* counts = state;
               plan_fetches({ids, wide}, count, {counts, counts + 3, counts + 3 + experts, experts, slots},
                            fetches, stream);
               run_fetches(fetches, std::min<int64_t>(count, experts), tensors, stream);
             });

  module.def("allocate_pinned", [](size_t bytes) { return uintptr_t(allocate_pinned(bytes)); });
  module.def("free_pinned", [](Address memory) { free_pinned(memory); });
}
