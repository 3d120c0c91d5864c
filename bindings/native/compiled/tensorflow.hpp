// The TensorFlow op RoundelCollective and its kernel. The kernel is asynchronous: it blocks no
// thread of the executor, so ranks may reach a graph's collectives in any order.
#pragma once

#include <string>

namespace roundel::compiled {

/// Registers the op and its kernel. Call it once, after TensorFlow has been imported. It throws
/// CollectiveError if that TensorFlow is unsuitable. Pass `lends_callbacks` for releases before
/// 2.22, whose done callback is valid only until the kernel's compute function returns.
void register_with_tensorflow(bool lends_callbacks);
/// Registers the kernel for tensors in GPU memory, after register_with_tensorflow(). `device_type`
/// is normally "GPU". Tests with a simulated GPU pass "CPU", and a `label` that tells this kernel
/// from the ordinary one.
void register_gpu_kernel(const std::string& device_type, const std::string& label);

}  // namespace roundel::compiled
