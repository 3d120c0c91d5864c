// Tells what the program has done to gradients since a Reducer last saw them.
#pragma once

#include <algorithm>

#include "runtime/reducer/plan.hpp"

namespace roundel::reducer {

enum class Change : std::uint8_t {
  kNone,
  kInPlace,  // or removed
  kReplaced,
};

/// A snapshot of the Stamps of an optimizer's gradients, which shows later changes to them. It
/// misses writes that do not raise the version counter, such as those through PyTorch's `.data`.
/// One thread at a time.
class Marks {
 public:
  void take(std::span<const Entry> entries) {
    marks_.resize(entries.size());
    for (std::size_t index = 0; index < entries.size(); ++index) {
      const std::shared_ptr<Parameter>& parameter = entries[index].parameter;
      if (marks_[index].parameter != parameter) marks_[index].parameter = parameter;
      marks_[index].stamp = parameter->stamp();
    }
  }

  /// The greatest change to any gradient but that of `ignored`.
  [[nodiscard]] Change change(const Parameter* ignored = nullptr) const {
    Change change = Change::kNone;
    for (const Mark& mark : marks_) {
      if (mark.parameter.get() == ignored) continue;
      const Stamp now = mark.parameter->stamp();
      if (now.identity != 0 && now.identity != mark.stamp.identity) return Change::kReplaced;
      if (now != mark.stamp) change = Change::kInPlace;
    }
    return change;
  }

  /// The parameters whose gradient is the same tensor, and has not been written since. One write to
  /// that of `accumulated` does not count.
  [[nodiscard]] std::vector<Parameter*> untouched(const Parameter* accumulated) const {
    std::vector<Parameter*> parameters;
    for (const Mark& mark : marks_) {
      if (mark.stamp.identity == 0) continue;
      const std::uint64_t writes = mark.parameter.get() == accumulated ? 1 : 0;
      if (mark.parameter->stamp() == Stamp{mark.stamp.identity, mark.stamp.version + writes}) {
        parameters.push_back(mark.parameter.get());
      }
    }
    return parameters;
  }

  /// The parameters that still have the same tensor as their gradient, changed or not.
  [[nodiscard]] std::vector<Parameter*> survivors() const {
    std::vector<Parameter*> parameters;
    for (const Mark& mark : marks_) {
      if (survives(mark)) parameters.push_back(mark.parameter.get());
    }
    return parameters;
  }
  [[nodiscard]] bool has_survivor() const {
    return std::any_of(marks_.begin(), marks_.end(), survives);
  }
  /// Whether there were gradients, and none is left.
  [[nodiscard]] bool are_dropped() const {
    const auto had_gradient = [](const Mark& mark) { return mark.stamp.identity != 0; };
    return std::any_of(marks_.begin(), marks_.end(), had_gradient) && !has_survivor();
  }

 private:
  struct Mark {
    std::shared_ptr<Parameter> parameter;
    Stamp stamp;
  };

  static bool survives(const Mark& mark) {
    return mark.stamp.identity != 0 && mark.parameter->stamp().identity == mark.stamp.identity;
  }

  std::vector<Mark> marks_;
};

}  // namespace roundel::reducer
