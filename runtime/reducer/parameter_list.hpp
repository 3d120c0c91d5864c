// An optimizer's parameters as they are now: the program may add, freeze and share them.
#pragma once

#include "runtime/reducer/ports.hpp"

namespace roundel::reducer {

/// The parameters of one Reducer, and the plan for those that it owns. Its threading rule applies.
class ParameterList {
 public:
  explicit ParameterList(Reducer& owner) : owner_(&owner) {}
  ParameterList(const ParameterList&) = delete;
  ParameterList& operator=(const ParameterList&) = delete;
  ~ParameterList() { release(); }

  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  /// Whether another optimizer has taken some since claim().
  [[nodiscard]] bool has_lost() const { return has_lost_; }
  const std::shared_ptr<const Plan>& plan(Optimizer& optimizer);

  /// Replaces the list. claim() must follow.
  void assign(std::vector<Entry> entries, Groups groups, std::size_t bucket_size);
  /// Makes this list's Reducer the owner of all its parameters. `on_loss` is called with the
  /// previous owner of each parameter that changes hands.
  void claim(void (*on_loss)(Reducer&));
  void lose_one();
  /// Keeps reducing the parameters of the present plan until settle_debts(), even if they are
  /// frozen: they have gradients that no sync has seen.
  void owe_plan();
  void settle_debts();
  void announce_accumulations() const;

 private:
  void release();

  Reducer* owner_;
  std::vector<Entry> entries_;
  Groups groups_;
  std::size_t bucket_size_ = 0;
  std::vector<std::shared_ptr<Parameter>> owed_;  // sorted
  std::shared_ptr<const Plan> plan_;
  bool has_lost_ = false;
};

}  // namespace roundel::reducer
