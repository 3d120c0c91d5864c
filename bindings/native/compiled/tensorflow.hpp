// The op RoundelCollective and its kernel. The kernel is asynchronous: it holds no thread of the
// executor's, so ranks may reach a graph's collectives in any order.
#pragma once

namespace roundel::compiled {

/// Call it once, after TensorFlow has been imported. Throws CollectiveError if that is unsuitable.
/// Before 2.22, TensorFlow only lends the callback that ends a kernel, until the kernel has
/// started.
void register_with_tensorflow(bool lends_callbacks);

}  // namespace roundel::compiled
