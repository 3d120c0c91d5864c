// The buckets of an optimizer's gradients, each of which is reduced as one operation.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/reducer/parameter.hpp"

namespace roundel::reducer {

using Indices = std::vector<std::size_t>;

/// Horovod's `groups`: tensors that travel together whatever their size.
struct Groups {
  std::size_t count = 0;         // cut the tensors into this many runs, unless it is 0
  std::vector<Indices> lists{};  // or else make a bucket of each list
};

/// Returns the indices of tensors with these sizes, in buckets of about `limit` bytes.
///
/// The last tensors come first, which is roughly the order in which backward produces gradients.
/// The buckets depend on nothing that happens at run time, so every rank and every rerun has the
/// same ones.
std::vector<Indices> cut_into_buckets(std::span<const std::size_t> sizes, std::size_t limit,
                                      const Groups& groups = {});

/// A parameter as one optimizer has it.
struct Entry {
  std::shared_ptr<Parameter> parameter;
  std::string label;  // for messages
  std::size_t bytes = 0;
  bool is_trainable = true;
  bool is_on_gpu = false;
};

/// The division of an optimizer's parameters into buckets. It is reused until the parameters
/// change, and is immutable.
struct Plan {
  static constexpr std::size_t kNoBucket = SIZE_MAX;

  /// Plans the reduction of the entries at `reduced`. The lists of `groups` index all the entries.
  Plan(std::string optimizer, std::span<const Entry> entries, const Indices& reduced,
       std::size_t bucket_size, const Groups& groups);

  std::string name;  // the same on all members
  std::vector<std::vector<Entry>> buckets;
  std::vector<Parameter*> parameters;  // those of the buckets, in their order
  Indices bucket_of;                   // by the index of an entry
  bool is_on_cpu = true;
};

}  // namespace roundel::reducer
