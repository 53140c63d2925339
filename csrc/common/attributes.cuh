// A kernel's attributes. Reading or setting one takes nearly as long as a launch.
#pragma once

#include <map>

#include "common/launch.cuh"

namespace narrowcast {

template <typename... Parameters>
cudaFuncAttributes attributes_of(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

// Sets one at a thread's first call for this kernel and device. Returns the version of the kernel's PTX.
template <typename... Parameters>
int set_attribute_once(void (*kernel)(Parameters...), cudaFuncAttribute attribute, int value) {
  thread_local std::map<std::pair<const void*, int>, int> versions;
  int device;
  check(cudaGetDevice(&device));
  int& version = versions[{reinterpret_cast<const void*>(kernel), device}];
  if (version == 0) {
    check(cudaFuncSetAttribute(kernel, attribute, value));
    version = attributes_of(kernel).ptxVersion;
  }
  return version;
}

}  // namespace narrowcast
