ops_sources = files(
  'adasum/adasum_backend.cpp',
  'buffer_pool.cpp',
  'byte_list.cpp',
  'cpu/reduce.cpp',
  'cpu/strided_copy.cpp',
  'layout.cpp',
  'mpi/api.cpp',
  'mpi/mpi_transport.cpp',
  'mpi/oob_endpoint.cpp',
  'net/net_backend.cpp',
  'net/net_channel.cpp',
  'net/oob_stream.cpp',
  'net/pairwise_reduction.cpp',
  'net/rail.cpp',
  'net/schedule.cpp',
  'net/slice_pipeline.cpp',
  'net/socket_rendezvous.cpp',
  'net/socket_transport.cpp',
  'reduction.cpp',
  'shm/doorbell.cpp',
  'shm/liveness_table.cpp',
  'shm/lockstep.cpp',
  'shm/ring_table.cpp',
  'shm/segment.cpp',
  'shm/shm_backend.cpp',
  'shm/shm_channel.cpp',
  'tiered/tiered_backend.cpp',
)
# Highway includes this file again for each instruction set, so it is compiled alone.
simd_library = static_library(
  'roundel_simd',
  'cpu/reduce_simd.cpp',
  include_directories: includes,
  dependencies: libraries['highway'],
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['unity=off'],
)
ops_headers = files('include/roundel/tensor_view.hpp', 'include/roundel/types.hpp')

subdir('nccl')
