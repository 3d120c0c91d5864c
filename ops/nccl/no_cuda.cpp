// Replaces cuda_api.cpp in a build without CUDA.
#include "ops/nccl/api.hpp"

namespace roundel::gpu {

Api& load_api() {
  throw CollectiveError(
      "this Roundel was built without CUDA, so it cannot use a GPU. Install nvcc (conda install -c "
      "conda-forge cuda-nvcc, or the CUDA Toolkit), then build again with: pip install "
      "--force-reinstall --no-deps . --config-settings=setup-args=-Dcuda=enabled. To train on the "
      "CPU instead, set CUDA_VISIBLE_DEVICES to an empty string");
}

}  // namespace roundel::gpu
