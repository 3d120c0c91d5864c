#include "ops/mpi/oob_endpoint.hpp"

#include <algorithm>
#include <mutex>

namespace roundel::mpi {
namespace {

constexpr int kHighestTag = 32767;  // that MPI guarantees

// A program that has started MPI may finalise it while the watchdog still looks for letters.
std::mutex finalising;
bool is_mpi_over = false;  // guarded by it

int note_finalising(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  const std::lock_guard lock(finalising);
  is_mpi_over = true;
  return MPI_SUCCESS;
}

/// An error counts as an end: the letter is lost, which shows as silence.
bool has_ended(MPI_Request& request) {
  int flag = 0;
  return MPI_Test(&request, &flag, MPI_STATUS_IGNORE) != MPI_SUCCESS || flag != 0;
}

}  // namespace

OobEndpoint::OobEndpoint(MPI_Comm world, OobQueue box)
    : world_(world), tag_(kHighestTag - static_cast<int>(box)) {
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  static std::once_flag once;
  std::call_once(once, [] {
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note_finalising, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  });
}

OobEndpoint::~OobEndpoint() {
  for (std::list<Envelope>* messages : {&outgoing_, &incoming_}) {
    unfinished().splice(unfinished().end(), *messages);
  }
}

std::list<OobEndpoint::Envelope>& OobEndpoint::unfinished() {
  static auto* const messages = new std::list<Envelope>;
  return *messages;
}

void OobEndpoint::send_oob(int to, std::string text) {
  const std::lock_guard lock(finalising);
  if (is_mpi_over) return;
  has_posted_ = true;
  auto& [message, request] = outgoing_.emplace_back(Envelope{{to, std::move(text)}});
  MPI_Isend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, to, tag_, world_,
            &request);
}

std::optional<OobMessage> OobEndpoint::receive_oob() {
  const std::lock_guard lock(finalising);
  if (is_mpi_over) return std::nullopt;
  outgoing_.remove_if([](Envelope& envelope) { return has_ended(envelope.request); });
  int arrived = 0;
  MPI_Status status;
  while (MPI_Iprobe(MPI_ANY_SOURCE, tag_, world_, &arrived, &status) == MPI_SUCCESS &&
         arrived != 0) {
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    auto& [message, request] = incoming_.emplace_back(
        Envelope{{status.MPI_SOURCE, std::string(static_cast<std::size_t>(length), '\0')}});
    if (MPI_Irecv(message.text.data(), length, MPI_BYTE, message.peer, tag_, world_, &request) !=
        MPI_SUCCESS) {
      incoming_.pop_back();
      break;
    }
  }
  const auto whole = std::find_if(incoming_.begin(), incoming_.end(),
                                  [](Envelope& envelope) { return has_ended(envelope.request); });
  if (whole == incoming_.end()) return std::nullopt;
  OobMessage message = std::move(whole->message);
  incoming_.erase(whole);
  return message;
}

}  // namespace roundel::mpi
