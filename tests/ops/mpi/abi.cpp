// Compares ops/mpi/abi.hpp with the mpi.h that it is compiled against. test_mpi_abi.py runs it.
#include "ops/mpi/abi.hpp"

#include <dlfcn.h>
#include <mpi.h>

#include <type_traits>

namespace mpi = roundel::mpi;

#ifdef MPICH
using Abi = mpi::MpichAbi;
#else
using Abi = mpi::OpenMpiAbi;
#endif

template <typename... Handles>
constexpr bool kAreHandles = ((sizeof(Handles) ==
                                   sizeof(Abi::Handle) &&  // NOLINT(bugprone-sizeof-expression)
                               std::is_pointer_v<Handles> == std::is_pointer_v<Abi::Handle>)&&...);

static_assert(
    kAreHandles<MPI_Comm, MPI_Group, MPI_Request, MPI_Datatype, MPI_Op, MPI_Errhandler, MPI_Info>);
static_assert(sizeof(MPI_Status) == sizeof(Abi::Status));
static_assert(offsetof(MPI_Status, MPI_SOURCE) == offsetof(Abi::Status, source));
static_assert(MPI_SUCCESS == 0 && MPI_ANY_SOURCE == Abi::kAnySource);
static_assert(MPI_COMM_TYPE_SHARED == Abi::kCommTypeShared);
static_assert(MPI_THREAD_SERIALIZED == mpi::kThreadSerialized);
static_assert(MPI_THREAD_MULTIPLE == mpi::kThreadMultiple);
static_assert(MPI_MAX_ERROR_STRING <= mpi::kLongestText);
static_assert(MPI_MAX_LIBRARY_VERSION_STRING <= mpi::kLongestText);

void* mpi::address_of(const char* symbol) { return dlsym(RTLD_DEFAULT, symbol); }

int main() {
  const Abi abi;
  const bool is_right = abi.comm_world == MPI_COMM_WORLD && abi.comm_self == MPI_COMM_SELF &&
                        abi.byte == MPI_BYTE && abi.integer == MPI_INT && abi.min == MPI_MIN &&
                        abi.errors_return == MPI_ERRORS_RETURN && abi.info_null == MPI_INFO_NULL;
  return is_right ? 0 : 1;
}
