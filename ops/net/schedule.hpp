// The schedules of the collectives between hosts: who sends what to whom, in which step.
//
// All follow one binary tree. Its root has every member of the group, and each node is split into a
// first half, which gets the odd member, and a second half. A step *joins* the two halves of a
// node, so any number of members takes ceil(log2(members)) steps from the leaves to the root:
//
//   member    0   1   2   3   4
//   step 0    +---+   |   |   |
//   step 1      +-----+   +---+
//   step 2         +--------+        the sum is ((0 + 1) + 2) + (3 + 4)
//
// The data is cut into as many *parts* as there are members. In a *halving* step the members of a
// node share the parts out, so that each is left with about half of those that it had. In a
// *doubling* step each keeps its parts, and both halves end with the same data. Halving sends fewer
// bytes, but has to be undone afterwards by a *gathering* step. Since both add along the same tree,
// the result does not depend on which was used.
//
// Few members can instead exchange their parts *directly*, in one step. The owner of a part then
// adds all its terms, still along that tree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace roundel::net {

/// The numbers from `begin` up to, but not including, `end`. A plain value.
struct Interval {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool contains(std::size_t number) const { return begin <= number && number < end; }
};

/// What one member does in one step. A plain value.
struct Step {
  /// Some parts of the data, and the member that they go to or come from.
  struct Message {
    std::size_t peer;
    Interval parts;
  };

  std::size_t level = 0;  // 0 next to the deepest leaves
  Interval own_half;      // in members
  Interval other_half;    // in members
  Interval kept;          // the parts that this member has once the halves are joined
  bool gathers = false;
  bool is_direct = false;  // then its own half is this member, and the other is the whole group
  std::vector<Message> sends{};
  std::vector<Message> receives{};
};

using Schedule = std::vector<Step>;

/// How many of a node's `members` are in its first half, which gets the odd one.
constexpr std::size_t first_half_of(std::size_t members) { return (members + 1) / 2; }

/// The height of the tree.
std::size_t levels_for(std::size_t members);

/// The steps from the leaves to the root, of which the first `halvings` halve and the rest double.
Schedule joining_steps(std::size_t members, std::size_t me, std::size_t halvings);

/// The steps that undo those halvings, last first.
Schedule gathering_steps(std::size_t members, std::size_t me, std::size_t halvings);

/// One step that does the work of all the halvings, or of all the steps that undo them.
Step direct_step(std::size_t members, std::size_t me, bool gathers);

/// Drops the messages that a broadcast does not need: those from members that have nothing yet, and
/// those to members that have their contents already.
void keep_what_spreads_from(std::size_t root, Schedule& steps);

/// The member that is left with `part` when every step has halved.
std::size_t owner_of(std::size_t part, std::size_t members);

enum class Collective : std::uint8_t { kAllreduce, kBroadcast, kReducescatter, kAllgather };

/// How a collective is carried out. A plain value.
struct Algorithm {
  std::size_t halvings;
  /// How many slices the data is cut into. They follow each other through the steps.
  std::size_t slices;
  bool is_direct = false;  // one step stands for all the halvings
};

/// The size of a collective's larger side. A plain value.
struct Load {
  std::size_t bytes;
  /// How many times as large partial totals are as the terms. A direct step sends none of them.
  std::size_t widening = 1;
};

/// The one place where an algorithm is chosen. About `chunk` bytes may be in flight at a time.
Algorithm choose_algorithm(Collective collective, Load load, std::size_t members,
                           std::size_t chunk);

}  // namespace roundel::net
