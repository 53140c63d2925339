// Python passes each struct as a tuple of its fields, in order.
#include "common/bindings.h"

#include "decode/attention.h"

using namespace narrowcast;

namespace {

// Converts to whatever field it initializes.
struct Field {
  pybind11::handle given;

  template <typename T>
  operator T() const;
};

template <typename T, size_t... kIndex>
T from_fields(pybind11::handle given, std::index_sequence<kIndex...>) {
  const auto fields = given.cast<pybind11::tuple>();
  if (fields.size() != sizeof...(kIndex)) throw std::invalid_argument("a tuple does not match its struct");
  return T{Field{fields[kIndex].ptr()}...};
}

template <typename T, typename... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { T{Fields{}..., Field{}}; }) {
    return count_fields<T, Fields..., Field>();
  } else {
    return sizeof...(Fields);
  }
}

template <typename T>
Field::operator T() const {
  if constexpr (std::is_pointer_v<T>) {
    return given.cast<Address>();
  } else if constexpr (std::is_enum_v<T>) {
    return T(given.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    return given.cast<T>();
  } else {
    return from_fields<T>(given, std::make_index_sequence<count_fields<T>()>());
  }
}

template <typename Arguments>
auto taking_fields(void (*function)(const Arguments&, Stream)) {
  return
      [=](pybind11::tuple fields, Address stream) { function(Field{fields}.operator Arguments(), stream); };
}

}  // namespace

PYBIND11_MODULE(decode, module) {
  module.def("gemv", [](const std::string& format, pybind11::tuple fields, Address stream) {
    gemv(format, Field{fields}.operator Gemv(), stream);
  });
  module.def("rms_norm", taking_fields(rms_norm));
  module.def("add_residual", taking_fields(add_residual));
  module.def("rope", taking_fields(rope));
  module.def("top_k", taking_fields(top_k));
  module.def("dispatch", taking_fields(dispatch));
  module.def("paged_attention", taking_fields(paged_attention));
  module.def("conv_update", taking_fields(conv_update));
  module.def("delta_rule", taking_fields(delta_rule));
  module.def("conv_prefill", taking_fields(conv_prefill));
  module.def("delta_rule_prefill", taking_fields(delta_rule_prefill));
}
