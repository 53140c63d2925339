// What every op's bindings need. Python passes tensors and streams as plain addresses, so no source includes
// a PyTorch header: kernels compile in seconds, and serve any version of PyTorch.
#pragma once

#include <pybind11/pybind11.h>

#include "common/types.h"

namespace narrowcast {

struct Address {
  uintptr_t value;

  template <typename T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace narrowcast

template <>
struct pybind11::detail::type_caster<narrowcast::Address> {
  PYBIND11_TYPE_CASTER(narrowcast::Address, const_name("int"));

  bool load(handle source, bool) {
    if (!PyLong_Check(source.ptr())) return false;
    value.value = reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(source.ptr()));
    return true;
  }
};
