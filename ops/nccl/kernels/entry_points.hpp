// The kernels' addresses, for cudaLaunchKernel().
#pragma once

namespace roundel::gpu {

const void* convert_kernel();  // takes a ConvertBatch
const void* strided_kernel();  // takes a StridedCopy

}  // namespace roundel::gpu
