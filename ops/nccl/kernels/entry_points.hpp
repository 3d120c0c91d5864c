// The kernels' addresses, for cudaLaunchKernel().
#pragma once

namespace roundel::gpu {

struct Conversion;

const void* convert_kernel(const Conversion& how);  // takes a ConvertBatch
const void* strided_kernel();                       // takes a StridedCopy

}  // namespace roundel::gpu
