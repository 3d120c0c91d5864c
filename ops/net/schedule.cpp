#include "ops/net/schedule.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace roundel::net {
namespace {

/// About the bytes that a network moves in the time of two message latencies.
constexpr std::size_t kWorthAStep = std::size_t{64} << 10;
/// About how many bytes a core adds in the time that a network moves one.
constexpr std::size_t kAddedPerMoved = 32;
/// Up to this many members, a message to each of them costs less than a hop for each level.
constexpr std::size_t kMostInOneHop = 8;
/// Up to this many members, sending the terms directly costs less than sending partial totals of a
/// wider type.
constexpr std::size_t kMostToSendTerms = 32;
/// A slice of this size is summed and sent on while it is still in cache.
constexpr std::size_t kLongestSlice = std::size_t{1} << 20;

/// A node of the tree, which is a run of members.
using Node = Interval;

Node half_of(Node node, bool is_second) {
  const std::size_t middle = node.begin + first_half_of(node.size());
  return is_second ? Node{middle, node.end} : Node{node.begin, middle};
}

bool is_in_second_half(Node node, std::size_t member) {
  return half_of(node, true).contains(member);
}

// A member's *turn* is the position of its share among those of its node. The members share the
// parts evenly, and the node's two halves alternate along them. A member's share then lies within
// the share that it had in its half, even where the halves differ in size. So it never has to
// receive from its own half.
std::size_t turn_of(std::size_t member, Node node) {
  std::size_t turn = 0;
  for (std::size_t bit = 1; node.size() > 1; bit *= 2) {
    const bool is_second = is_in_second_half(node, member);
    if (is_second) turn += bit;
    node = half_of(node, is_second);
  }
  return turn;
}

std::size_t member_with_turn(std::size_t turn, Node node) {
  for (; node.size() > 1; turn /= 2) node = half_of(node, turn % 2 == 1);
  return node.begin;
}

Interval share_at(std::size_t turn, Node node, std::size_t parts) {
  return {turn * parts / node.size(), (turn + 1) * parts / node.size()};
}

/// One message for each member of `node` whose share has some of the `wanted` parts.
std::vector<Step::Message> holders_of(Interval wanted, Node node, std::size_t parts) {
  std::vector<Step::Message> messages;
  for (std::size_t turn = ((wanted.begin + 1) * node.size() - 1) / parts; wanted.begin < wanted.end;
       ++turn) {
    const std::size_t end = std::min(share_at(turn, node, parts).end, wanted.end);
    messages.push_back({member_with_turn(turn, node), {wanted.begin, end}});
    wanted.begin = end;
  }
  return messages;
}

void halve(Step& step, Node node, std::size_t me, std::size_t parts) {
  const Interval held = share_at(turn_of(me, step.own_half), step.own_half, parts);
  step.kept = share_at(turn_of(me, node), node, parts);
  step.receives = holders_of(step.kept, step.other_half, parts);
  step.sends = holders_of(held, node, parts);
  std::erase_if(step.sends, [me](const Step::Message& message) { return message.peer == me; });
}

/// Plans a doubling step in which every member has all the parts. The members of the two halves
/// pair off, and one that is left over receives from the last member of the other half.
void double_whole(Step& step, std::size_t me, std::size_t parts) {
  const std::size_t place = me - step.own_half.begin;
  const Node other = step.other_half;
  step.kept = {0, parts};
  step.receives = {{other.begin + std::min(place, other.size() - 1), step.kept}};
  const std::size_t end = me + 1 == step.own_half.end ? other.size() : place + 1;
  for (std::size_t peer = place; peer < std::min(end, other.size()); ++peer) {
    step.sends.push_back({other.begin + peer, step.kept});
  }
}

/// Plans a doubling step that follows some halving, in which the nodes `depth` levels below the
/// halves have divided the parts among their members. Each of those nodes exchanges with the node
/// that has the same place in the other half.
void double_shares(Step& step, std::size_t depth, std::size_t me, std::size_t parts) {
  Node own = step.own_half;
  Node mirror = step.other_half;
  for (; depth > 0; --depth) {
    const bool is_second = is_in_second_half(own, me);
    own = half_of(own, is_second);
    mirror = half_of(mirror, is_second);
  }
  step.kept = share_at(turn_of(me, own), own, parts);
  step.sends = step.receives = holders_of(step.kept, mirror, parts);
}

}  // namespace

std::size_t levels_for(std::size_t members) { return std::bit_width(members - 1); }

Schedule joining_steps(std::size_t members, std::size_t me, std::size_t halvings) {
  Schedule steps;
  Node node{0, members};
  for (std::size_t level = levels_for(members); node.size() > 1; node = steps.back().own_half) {
    const bool is_second = is_in_second_half(node, me);
    Step& step =
        steps.emplace_back(Step{--level, half_of(node, is_second), half_of(node, !is_second), {}});
    if (level < halvings) {
      halve(step, node, me, members);
    } else if (halvings == 0) {
      double_whole(step, me, members);
    } else {
      double_shares(step, level - halvings, me, members);
    }
  }
  std::reverse(steps.begin(), steps.end());
  return steps;
}

Schedule gathering_steps(std::size_t members, std::size_t me, std::size_t halvings) {
  Schedule steps = joining_steps(members, me, halvings);
  std::erase_if(steps, [halvings](const Step& step) { return step.level >= halvings; });
  std::reverse(steps.begin(), steps.end());
  for (Step& step : steps) {
    step.gathers = true;
    std::swap(step.sends, step.receives);
  }
  return steps;
}

Step direct_step(std::size_t members, std::size_t me, bool gathers) {
  const Node all{0, members};
  Step step{0, {me, me + 1}, all, share_at(turn_of(me, all), all, members), gathers, true};
  // A member starts with the one after it, so that they do not all send to the first one first.
  for (std::size_t distance = 1; distance < members; ++distance) {
    const std::size_t peer = (me + distance) % members;
    const Interval theirs = share_at(turn_of(peer, all), all, members);
    step.sends.push_back({peer, gathers ? step.kept : theirs});
    step.receives.push_back({peer, gathers ? theirs : step.kept});
  }
  return step;
}

void keep_what_spreads_from(std::size_t root, Schedule& steps) {
  for (Step& step : steps) {
    const bool is_here = step.own_half.contains(root);
    const bool is_there = step.other_half.contains(root);
    if (step.gathers ? is_there : !is_here) step.sends.clear();
    if (step.gathers ? is_here : !is_there) step.receives.clear();
  }
}

std::size_t owner_of(std::size_t part, std::size_t members) {
  return member_with_turn(part, {0, members});
}

Algorithm choose_algorithm(Collective collective, Load load, std::size_t members,
                           std::size_t chunk) {
  // The steps together send twice a slice's size, and each has two slices in flight.
  const std::size_t slice = std::min(kLongestSlice, chunk / 4);
  const auto slices_of = [slice](std::size_t bytes) { return (bytes + slice - 1) / slice; };
  const std::size_t bytes = load.bytes * (members > 2 ? load.widening : 1);
  const std::size_t levels = levels_for(members);
  const bool has_blocks =
      collective == Collective::kReducescatter || collective == Collective::kAllgather;
  // A halving costs one more step, to undo it. In return it halves the bytes of the steps above it,
  // and in an allreduce also the additions. A block for each member takes all the halvings.
  std::size_t halvings = has_blocks ? levels : 0;
  for (; halvings < levels; ++halvings) {
    const std::size_t share = bytes >> halvings;
    const std::size_t additions = collective == Collective::kAllreduce ? share / kAddedPerMoved : 0;
    if ((levels - halvings - 1) * share + additions <= std::min(kWorthAStep, slice / 4)) break;
  }
  const bool saves_bytes = bytes - load.bytes > kWorthAStep && members <= kMostToSendTerms;
  if (collective != Collective::kBroadcast && halvings > 0 &&
      (members <= kMostInOneHop || saves_bytes)) {
    return {levels, slices_of(load.bytes), true};
  }
  return {halvings, slices_of(bytes)};
}

}  // namespace roundel::net
