// The two binary interfaces of MPI, as far as Roundel uses them. They are declared here so that a
// build needs no mpi.h, and serves both. tests/ops/mpi checks them against the real headers.
#pragma once

#include <cstddef>

namespace roundel::mpi {

/// The values of MPI_THREAD_SERIALIZED and MPI_THREAD_MULTIPLE, which both interfaces share.
inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;
/// An upper bound on the length of an error string or a version string, in both interfaces.
inline constexpr std::size_t kLongestText = 8192;

/// The address of a function or an object of the loaded MPI. Throws CollectiveError.
void* address_of(const char* symbol);

/// The ABI of Open MPI 3 to 5, and of Spectrum MPI. A handle is the address of an object.
struct OpenMpiAbi {
  using Handle = void*;
  struct Status {
    int source;
    int tag;
    int error;
    int is_cancelled;
    std::size_t count;
  };

  static constexpr int kAnySource = -1;
  static constexpr int kCommTypeShared = 0;

  Handle comm_world = address_of("ompi_mpi_comm_world");
  Handle comm_self = address_of("ompi_mpi_comm_self");
  Handle byte = address_of("ompi_mpi_byte");
  Handle integer = address_of("ompi_mpi_int");
  Handle min = address_of("ompi_mpi_op_min");
  Handle errors_return = address_of("ompi_mpi_errors_return");
  Handle info_null = address_of("ompi_mpi_info_null");

  static Handle comm_from_fortran(int handle) {
    return reinterpret_cast<Handle (*)(int)>(address_of("MPI_Comm_f2c"))(handle);
  }
};

/// The ABI of MPICH, which Intel MPI, Cray MPICH and MVAPICH share. A handle is an integer.
struct MpichAbi {
  using Handle = int;
  struct Status {
    int count_low;
    int count_high;
    int source;
    int tag;
    int error;
  };

  static constexpr int kAnySource = -2;
  static constexpr int kCommTypeShared = 1;

  Handle comm_world = 0x44000000;
  Handle comm_self = 0x44000001;
  Handle byte = 0x4c00010d;
  Handle integer = 0x4c000405;
  Handle min = 0x58000002;
  Handle errors_return = 0x54000001;
  Handle info_null = 0x1c000000;

  static Handle comm_from_fortran(int handle) { return handle; }
};

}  // namespace roundel::mpi
