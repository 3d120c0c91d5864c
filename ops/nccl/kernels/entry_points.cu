// The kernels' entry points, in the only file that nvcc compiles. Their bodies are in headers, so
// that tests can run them on the host too.
#include "ops/nccl/kernels/convert.hpp"
#include "ops/nccl/kernels/entry_points.hpp"
#include "ops/nccl/kernels/strided.hpp"

namespace roundel::gpu {

template <typename Kernel>
__global__ void __launch_bounds__(kBlockThreads) convert(const ConvertBatch batch) {
  batch.run<Kernel>(blockIdx.x, threadIdx.x);
}

__global__ void __launch_bounds__(kBlockThreads) copy_strided(const StridedCopy copy) {
  copy.run(blockIdx.x, threadIdx.x);
}

const void* convert_kernel(const Conversion& how) {
  return with_kernel(how, [](auto kernel) {
    void (*const entry)(ConvertBatch) = convert<decltype(kernel)>;
    return reinterpret_cast<const void*>(entry);
  });
}

const void* strided_kernel() { return reinterpret_cast<const void*>(&copy_strided); }

}  // namespace roundel::gpu
