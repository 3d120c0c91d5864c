// The calls of MPI that Roundel makes, with handles that are the same for either binary interface.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace roundel::mpi {

enum class Comm : std::intptr_t {};
enum class Request : std::intptr_t {};

/// What a probe learns of a message. A plain value.
struct Envelope {
  int source = 0;
  std::size_t size = 0;
};

/// The MPI library of this process. A call that fails throws CollectiveError, which names `peer`
/// if there is one. The threading rule is MPI's.
class Api {
 public:
  virtual ~Api() = default;

  /// The library's name and version, followed by pages of build details. It starts nothing.
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual bool is_initialised() const = 0;
  [[nodiscard]] virtual bool is_finalised() const = 0;
  virtual void initialise(int thread_level) const = 0;
  [[nodiscard]] virtual int thread_level() const = 0;
  virtual void finalise() const = 0;
  /// Has `callback` called as MPI_Finalize begins, whoever calls that.
  virtual void before_finalising(void (*callback)()) const = 0;

  [[nodiscard]] virtual Comm world() const = 0;
  [[nodiscard]] virtual Comm from_fortran(int handle) const = 0;
  [[nodiscard]] virtual Comm duplicate(Comm comm) const = 0;
  /// Creates a communicator of `ranks`. Only those ranks need to call it.
  [[nodiscard]] virtual Comm subset(Comm comm, std::span<const int> ranks) const = 0;
  [[nodiscard]] virtual Comm split_by_host(Comm comm) const = 0;
  virtual void free(Comm comm) const = 0;
  /// Makes a failure on `comm` throw, where MPI would abort the job.
  virtual void return_errors(Comm comm) const = 0;
  [[nodiscard]] virtual int rank(Comm comm) const = 0;
  [[nodiscard]] virtual int size(Comm comm) const = 0;

  [[nodiscard]] virtual int minimum(Comm comm, int own) const = 0;
  /// Starts a non-blocking allreduce with MPI_MIN. Both numbers must outlive the request.
  [[nodiscard]] virtual Request begin_minimum(Comm comm, const int* own, int* least) const = 0;
  [[nodiscard]] virtual std::vector<int> allgather(Comm comm, int own) const = 0;

  [[nodiscard]] virtual Request send(Comm comm, int peer, int tag,
                                     std::span<const std::byte> data) const = 0;
  [[nodiscard]] virtual Request receive(Comm comm, int peer, int tag,
                                        std::span<std::byte> data) const = 0;
  /// Calls MPI_Iprobe. With no `peer`, it looks for a message from any rank.
  [[nodiscard]] virtual std::optional<Envelope> probe(Comm comm, std::optional<int> peer,
                                                      int tag) const = 0;
  /// Returns whether `request` has ended. One that has ended, or failed, is reset.
  virtual bool test(std::optional<Request>& request, std::optional<int> peer) const = 0;
  virtual void cancel(Request request) const noexcept = 0;
};

/// Binds the MPI whose symbols are global in this process. Throws CollectiveError if it lacks one.
const Api& bind_open_mpi();
const Api& bind_mpich();

}  // namespace roundel::mpi
