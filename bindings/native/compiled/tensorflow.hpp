// The TensorFlow op RoundelCollective and its kernel. The kernel is asynchronous: it blocks no
// thread of the executor, so ranks may reach a graph's collectives in any order.
#pragma once

#include <string>

namespace roundel::compiled {

/// Registers the op and its kernel. Call it once, after TensorFlow has been imported. It throws
/// CollectiveError if that TensorFlow is unsuitable. Pass `lends_callbacks` for releases before
/// 2.22, whose done callback is valid only until the kernel's compute function returns.
void register_with_tensorflow(bool lends_callbacks);
/// Then registers the kernel for tensors in a GPU's memory. It is for the device type "GPU", but a
/// label lets it stand beside the other one on a CPU, where the GPU is simulated.
void register_gpu_kernel(const std::string& device_type, const std::string& label);

}  // namespace roundel::compiled
