// Programmatic dependent launch, for a Grid that starts early. Before sm_90 these calls do nothing.
#pragma once

#include <nv/target>

namespace narrowcast {

// Once every block has called this, a kernel that starts early may begin.
__device__ inline void launch_dependent_grid() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (asm volatile("griddepcontrol.launch_dependents;");))
}

// Waits until the kernel before this one has ended, and its writes are visible.
__device__ inline void wait_for_previous_grid() {
  NV_IF_TARGET(NV_PROVIDES_SM_90, (asm volatile("griddepcontrol.wait;" :: : "memory");))
}

}  // namespace narrowcast
