// The TensorFlow op RoundelCollective and its kernel. The kernel is asynchronous: it blocks no
// thread of the executor, so ranks may reach a graph's collectives in any order.
#pragma once

namespace roundel::compiled {

/// Registers the op and its kernel. Call it once, after TensorFlow has been imported. It throws
/// CollectiveError if that TensorFlow is unsuitable. Pass `lends_callbacks` for releases before
/// 2.22, whose done callback is valid only until the kernel's compute function returns.
void register_with_tensorflow(bool lends_callbacks);

}  // namespace roundel::compiled
