#include "tests/runtime/reducer/simulation.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace roundel::test {
namespace {

using reducer::Stage;

void merge_into(reducer::Vote& total, const reducer::Vote& vote) {
  using Words = std::array<std::int32_t, sizeof(reducer::StepStatus) / sizeof(std::int32_t)>;
  auto words = std::bit_cast<Words>(total.status);
  const auto theirs = std::bit_cast<Words>(vote.status);
  for (std::size_t at = 0; at < words.size(); ++at) words[at] = std::max(words[at], theirs[at]);
  total.status = std::bit_cast<reducer::StepStatus>(words);
  total.forms.resize(vote.forms.size());
  for (std::size_t at = 0; at < vote.forms.size(); ++at)
    total.forms[at].dense = total.forms[at].dense || vote.forms[at].dense;
}

}  // namespace

reducer::Form ScalarParameter::form() {
  return gradient ? reducer::Form::kDense : reducer::Form::kAbsent;
}

reducer::Stamp ScalarParameter::stamp() {
  return gradient ? reducer::Stamp{gradient->identity, gradient->version} : reducer::Stamp();
}

void ScalarParameter::abandon() {
  if (gradient) gradient = make(gradient->value);
}

std::shared_ptr<Scalar> ScalarParameter::make(double value) {
  return std::make_shared<Scalar>(Scalar{value, ++tensors_});
}

void ScalarParameter::add(double term) {
  if (!gradient) gradient = make(0);
  if (gradient->in_flight != 0) FAIL("a gradient was added to while it was being reduced");
  gradient->value += term;
  ++gradient->version;
}

void ScalarParameter::scale(double factor) {
  if (gradient) add(gradient->value * (factor - 1));
}

SimulatedMember::SimulatedMember(ReducerGroup& group, Member member, ReduceOp op,
                                 std::size_t parameter_count, std::size_t bucket_size)
    : machine(member, op, *this, *this, uneven_pass_), group_(&group) {
  std::vector<reducer::Entry> entries;
  while (entries.size() < parameter_count) {
    entries.push_back({parameters.emplace_back(std::make_shared<ScalarParameter>()), "weight", 1});
  }
  machine.set_parameters(std::move(entries), {}, bucket_size);
}

void SimulatedMember::backward(const std::vector<std::pair<std::size_t, double>>& terms,
                               bool reduces, bool raises) {
  then([this, reduces] {
    ++passes_;
    machine.accumulation().is_suspended = !reduces;
  });
  bool is_first = true;
  for (const auto& [index, term] : terms) {
    ScalarParameter* const parameter = parameters[index].get();
    then([this, parameter] {
      if (parameter->announces) machine.make_way_for(*parameter);
    });
    then([this, parameter, value = term, is_first] {
      if (parameter->announces) machine.before_accumulation(*parameter);
      parameter->add(value);
      if (is_first) machine.enter_pass(*parameter);
      machine.after_accumulation(*parameter);
    });
    is_first = false;
  }
  then([this, raises] {
    if (raises) return machine.fail_pass();
    if (machine.end_pass()) machine.finish_pass();
  });
}

void SimulatedMember::step(reducer::StepRequest request) {
  then([this] { machine.settle(); });
  then([this, request] { machine.begin_step(request); });
  // The leader's gradients reach the others as if by a broadcast, which all wait for.
  then([this] {
    checks_by_step.push_back(machine.checks());
    auto& gradients = steps.emplace_back();
    for (const auto& parameter : parameters) {
      gradients.push_back(parameter->gradient ? std::optional(parameter->gradient->value)
                                              : std::nullopt);
    }
    if (const auto leader = machine.checks().leader) {
      blocked_until_ = [this, leader] {
        return group_->members[*leader].steps.size() >= steps.size();
      };
    }
  });
  then([this] {
    if (const auto leader = machine.checks().leader) {
      steps.back() = group_->members[*leader].steps[steps.size() - 1];
      for (std::size_t index = 0; index < parameters.size(); ++index) {
        const std::optional<double> value = steps.back()[index];
        parameters[index]->gradient = value ? parameters[index]->make(*value) : nullptr;
      }
      machine.accept_totals();
    }
    machine.end_step();
    ++steps_taken;
  });
}

void SimulatedMember::join() {
  then([this] {
    machine.hand_over();
    machine.finish_handing_over();
  });
  then([this] { has_joined_ = true; });
}

void SimulatedMember::scale_gradients(double factor) {
  then([this, factor] {
    for (const auto& parameter : parameters) parameter->scale(factor);
  });
}

void SimulatedMember::drop_gradients() {
  then([this] {
    for (const auto& parameter : parameters) parameter->gradient.reset();
  });
}

bool SimulatedMember::has_ended() const {
  return program_.empty() && machine.awaited() == Stage::kClosed;
}

bool SimulatedMember::has_arrived() const {
  if (machine.awaited() == Stage::kVote) return vote_->is_done;
  if (machine.awaited() == Stage::kWithheld) return count_->is_done;
  return std::all_of(buckets_.begin(), buckets_.end(),
                     [](const auto& one) { return one->is_done; });
}

bool SimulatedMember::advance() {
  const bool waits = machine.awaited() != Stage::kClosed;
  if (has_ended() || (waits && !has_arrived()) || (blocked_until_ && !blocked_until_()))
    return false;
  blocked_until_ = nullptr;
  try {
    if (waits) {
      machine.arrived();
    } else {
      const Action action = std::move(program_.front());
      program_.pop_front();
      action();
    }
  } catch (const CollectiveError& failure) {
    machine.failed();
    error = failure.what();
    program_.clear();
  }
  return true;
}

std::shared_ptr<SimulatedMember::Part> SimulatedMember::submit(const std::string& name, Part part) {
  for (const auto& tensor : part.tensors) ++tensor->in_flight;
  const auto [position, is_new] = pending_.emplace(name, std::make_shared<Part>(std::move(part)));
  if (!is_new) FAIL(name << " was sent while it was still in flight");
  return position->second;
}

void SimulatedMember::send_bucket(const std::shared_ptr<const reducer::Plan>& plan,
                                  std::size_t index, reducer::Contents contents,
                                  bool /*computes_next*/) {
  Part part;
  for (const reducer::Entry& entry : plan->buckets[index]) {
    auto& parameter = static_cast<ScalarParameter&>(*entry.parameter);
    const bool is_sent = parameter.gradient && contents == reducer::Contents::kGradients;
    parameter.stand_in = is_sent ? nullptr : parameter.make(0);
    part.tensors.push_back(is_sent ? parameter.gradient : parameter.stand_in);
  }
  buckets_.push_back(submit("bucket " + std::to_string(index), std::move(part)));
  ++buckets_sent;
}

void SimulatedMember::send_vote(const std::shared_ptr<const reducer::Plan>& /*plan*/,
                                const reducer::Vote& vote) {
  vote_ = submit("vote", {{}, vote, {}, {}});
}

void SimulatedMember::send_withheld(const reducer::Plan& /*plan*/,
                                    const reducer::Withheld& withheld) {
  count_ = submit("count", {{}, {}, withheld, {}});
}

void SimulatedMember::measure() {
  measured_.clear();
  for (const auto& one : parameters) measured_.push_back(one->gradient ? one->gradient->value : 0);
}

double SimulatedMember::norm(const reducer::Parameter* ignored, bool as_measured) const {
  double total = 0;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const ScalarParameter& parameter = *parameters[index];
    if (&parameter == ignored || !parameter.gradient) continue;
    total = std::hypot(total, as_measured ? measured_[index] : parameter.gradient->value);
  }
  return total;
}

double SimulatedMember::growth(const reducer::Parameter* ignored) {
  const double before = norm(ignored, true);
  return before == 0 ? 1 : norm(ignored, false) / before;
}

ReducerGroup::ReducerGroup(std::size_t size, ReduceOp op, std::size_t parameters,
                           std::size_t bucket_size)
    : op_(op) {
  for (std::size_t rank = 0; rank < size; ++rank) {
    members.emplace_back(*this, Member{rank, size}, op, parameters, bucket_size);
  }
}

void ReducerGroup::run(std::mt19937& random) {
  std::vector<std::size_t> order(members.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (const std::size_t rank : order) {
      for (auto turns = 1 + random() % 8; turns > 0 && members[rank].advance(); --turns) {
        has_moved = true;
      }
    }
    // Operations often stay in flight for longer than they must.
    if (!has_moved || random() % 2 == 0) has_moved = end_an_operation() || has_moved;
    if (!error().empty()) return;
    if (!has_moved) has_moved = defer_a_wait();
  }
}

std::string ReducerGroup::error() const {
  for (const SimulatedMember& member : members) {
    if (!member.error.empty()) return member.error;
  }
  return {};
}

bool ReducerGroup::end_an_operation() {
  for (const SimulatedMember& member : members) {
    for (const auto& entry : member.pending_) {
      const auto is_in = [&](const SimulatedMember& one) {
        return one.has_joined_ || one.pending_.contains(entry.first);
      };
      if (!std::all_of(members.begin(), members.end(), is_in)) continue;
      end_operation(std::string(entry.first));
      return true;
    }
  }
  return false;
}

void ReducerGroup::end_operation(const std::string& name) {
  std::vector<std::shared_ptr<SimulatedMember::Part>> parts;
  SimulatedMember::Part total;
  std::vector<double> sums;
  for (SimulatedMember& member : members) {
    const auto node = member.pending_.extract(name);
    if (!node) {
      ++total.joined.members;
      total.joined.first_member += &member == &members.front() ? 1 : 0;
      continue;
    }
    const SimulatedMember::Part& part = *parts.emplace_back(node.mapped());
    sums.resize(part.tensors.size());
    for (std::size_t at = 0; at < sums.size(); ++at) sums[at] += part.tensors[at]->value;
    merge_into(total.vote, part.vote);
    total.withheld.members += part.withheld.members;
    total.withheld.first_member += part.withheld.first_member;
  }
  const double divisor = op_ == ReduceOp::kAverage ? static_cast<double>(members.size()) : 1;
  for (const auto& part : parts) {
    for (std::size_t at = 0; at < sums.size(); ++at) {
      part->tensors[at]->value = sums[at] / divisor;
      --part->tensors[at]->in_flight;
    }
    *part = {{}, total.vote, total.withheld, total.joined, true};
  }
}

bool ReducerGroup::defer_a_wait() {
  for (const Defer patience : {Defer::kWhenAllBlocked, Defer::kAsLastResort}) {
    for (SimulatedMember& member : members) {
      if (member.machine.awaited() == Stage::kClosed || member.machine.patience() != patience) {
        continue;
      }
      try {
        member.machine.deferred();
      } catch (const CollectiveError& failure) {
        member.error = failure.what();
        member.program_.clear();
      }
      return true;
    }
  }
  return false;
}

}  // namespace roundel::test
