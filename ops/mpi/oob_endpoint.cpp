#include "ops/mpi/oob_endpoint.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "roundel/types.hpp"

namespace roundel::mpi {
namespace {

constexpr int kHighestTag = 32767;  // the least MPI_TAG_UB that the standard allows

// A program that started MPI itself may finalise it while the watchdog still polls for messages.
std::mutex finalising;
bool is_mpi_finalised = false;  // guarded by `finalising`

void note_finalising() {
  const std::lock_guard lock(finalising);
  is_mpi_finalised = true;
}

}  // namespace

OobEndpoint::OobEndpoint(const Api& api, Comm world, OobQueue queue)
    : api_(&api), world_(world), tag_(kHighestTag - static_cast<int>(queue)) {
  static std::once_flag once;
  std::call_once(once, [&api] { api.before_finalising(note_finalising); });
}

OobEndpoint::~OobEndpoint() {
  for (std::list<InFlight>* messages : {&outgoing_, &incoming_}) {
    unfinished().splice(unfinished().end(), *messages);
  }
}

std::list<OobEndpoint::InFlight>& OobEndpoint::unfinished() {
  static auto* const messages = new std::list<InFlight>;
  return *messages;
}

void OobEndpoint::send_oob(int to, std::string text) {
  const std::lock_guard lock(finalising);
  if (is_mpi_finalised) return;
  has_sent_ = true;
  auto& [message, request] = outgoing_.emplace_back(InFlight{{to, std::move(text)}});
  try {
    request = api_->send(world_, to, tag_, std::as_bytes(std::span(message.text)));
  } catch (const CollectiveError&) {
    outgoing_.pop_back();
  }
}

bool OobEndpoint::has_ended(InFlight& entry) const {
  try {
    return api_->test(entry.request, entry.message.peer);
  } catch (const CollectiveError&) {
    return true;
  }
}

void OobEndpoint::post_receives() {
  try {
    while (const std::optional<Envelope> next = api_->probe(world_, std::nullopt, tag_)) {
      auto& [message, request] =
          incoming_.emplace_back(InFlight{{next->source, std::string(next->size, '\0')}});
      request = api_->receive(world_, message.peer, tag_,
                              std::as_writable_bytes(std::span(message.text)));
    }
  } catch (const CollectiveError&) {
    if (!incoming_.empty() && !incoming_.back().request) incoming_.pop_back();
  }
}

void OobEndpoint::collect_arrivals() {
  post_receives();
  // A short message may be whole before a long one that was sent earlier, and must wait for it.
  std::set<int> unfinished_peers;
  for (auto entry = incoming_.begin(); entry != incoming_.end();) {
    const auto current = entry++;
    if (!unfinished_peers.contains(current->message.peer) && has_ended(*current)) {
      arrived_.splice(arrived_.end(), incoming_, current);
    } else {
      unfinished_peers.insert(current->message.peer);
    }
  }
}

std::optional<OobMessage> OobEndpoint::receive_oob() {
  const std::lock_guard lock(finalising);
  if (is_mpi_finalised) return std::nullopt;
  if (arrived_.empty()) collect_arrivals();
  if (arrived_.empty()) {
    outgoing_.remove_if([this](InFlight& entry) { return has_ended(entry); });
    return std::nullopt;
  }
  OobMessage message = std::move(arrived_.front().message);
  arrived_.pop_front();
  return message;
}

}  // namespace roundel::mpi
