#include "ops/mpi/oob_endpoint.hpp"

#include <algorithm>
#include <mutex>

namespace roundel::mpi {
namespace {

constexpr int kHighestTag = 32767;  // the least MPI_TAG_UB that the standard allows

// A program that started MPI itself may finalise it while the watchdog still polls for messages.
std::mutex finalising;
bool is_mpi_finalised = false;  // guarded by `finalising`

int note_finalising(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  const std::lock_guard lock(finalising);
  is_mpi_finalised = true;
  return MPI_SUCCESS;
}

/// A request that fails counts as ended. Its message is lost, and the peer appears to be silent.
bool has_ended(MPI_Request& request) {
  int flag = 0;
  return MPI_Test(&request, &flag, MPI_STATUS_IGNORE) != MPI_SUCCESS || flag != 0;
}

}  // namespace

OobEndpoint::OobEndpoint(MPI_Comm world, OobQueue queue)
    : world_(world), tag_(kHighestTag - static_cast<int>(queue)) {
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  static std::once_flag once;
  std::call_once(once, [] {
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note_finalising, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  });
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
  MPI_Isend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, to, tag_, world_,
            &request);
}

std::optional<OobMessage> OobEndpoint::receive_oob() {
  const std::lock_guard lock(finalising);
  if (is_mpi_finalised) return std::nullopt;
  outgoing_.remove_if([](InFlight& entry) { return has_ended(entry.request); });
  int arrived = 0;
  MPI_Status status;
  while (MPI_Iprobe(MPI_ANY_SOURCE, tag_, world_, &arrived, &status) == MPI_SUCCESS &&
         arrived != 0) {
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    auto& [message, request] = incoming_.emplace_back(
        InFlight{{status.MPI_SOURCE, std::string(static_cast<std::size_t>(length), '\0')}});
    if (MPI_Irecv(message.text.data(), length, MPI_BYTE, message.peer, tag_, world_, &request) !=
        MPI_SUCCESS) {
      incoming_.pop_back();
      break;
    }
  }
  const auto whole = std::find_if(incoming_.begin(), incoming_.end(),
                                  [](InFlight& entry) { return has_ended(entry.request); });
  if (whole == incoming_.end()) return std::nullopt;
  OobMessage message = std::move(whole->message);
  incoming_.erase(whole);
  return message;
}

}  // namespace roundel::mpi
