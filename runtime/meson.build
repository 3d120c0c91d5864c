core_dependencies = [
  common,
  libraries['eigen'],
  libraries['highway'],
  libraries['json'],
  dependency('dl'),
]

# The CUDA code is a library of its own, so that the rest builds the same without CUDA.
cuda_library = static_library(
  'roundel_cuda',
  cuda_sources,
  include_directories: includes,
  dependencies: cuda,
  gnu_symbol_visibility: 'inlineshidden',
)

core_library = static_library(
  'roundel_core',
  ops_sources,
  gpu_sources,
  'api/captured_graph.cpp',
  'api/gradient_exchange.cpp',
  'api/instance.cpp',
  'api/persistent.cpp',
  'api/runtime.cpp',
  'base/claims.cpp',
  'base/log.cpp',
  'base/placement.cpp',
  'base/rank_set.cpp',
  'engine/engine.cpp',
  'engine/observer.cpp',
  'engine/process_set_worker.cpp',
  'engine/waiters.cpp',
  'execution/batch_blocks.cpp',
  'execution/cpu_communicator.cpp',
  'execution/executor.cpp',
  'execution/fusion.cpp',
  'execution/gpu_dispatcher.cpp',
  'execution/identity_contribution.cpp',
  'execution/nccl_path.cpp',
  'execution/result_sizes.cpp',
  'gpu/gpu_context.cpp',
  'gpu/launcher.cpp',
  'gpu/nccl_watch.cpp',
  'negotiation/ballot.cpp',
  'negotiation/negotiator.cpp',
  'negotiation/piggyback.cpp',
  'negotiation/signature.cpp',
  'p2p/endpoint.cpp',
  'p2p/link.cpp',
  'p2p/streams.cpp',
  'reducer/accumulation.cpp',
  'reducer/carry.cpp',
  'reducer/parameter_list.cpp',
  'reducer/plan.cpp',
  'reducer/reducer.cpp',
  'reducer/sync.cpp',
  'startup/findings.cpp',
  'startup/mpi_library.cpp',
  'startup/rank_context.cpp',
  'startup/watch.cpp',
  'startup/world.cpp',
  'submission/captures.cpp',
  'submission/gpu_binding.cpp',
  'submission/overlap.cpp',
  'submission/stream_sync.cpp',
  'submission/validation.cpp',
  'trace/events.cpp',
  'trace/rank_record.cpp',
  'trace/sensors.cpp',
  'trace/step_meter.cpp',
  'trace/timeline.cpp',
  'trace/tracer.cpp',
  'watchdog/diagnosis.cpp',
  'watchdog/status.cpp',
  'watchdog/submitters.cpp',
  'watchdog/watchdog.cpp',
  include_directories: includes,
  dependencies: core_dependencies,
  gnu_symbol_visibility: 'inlineshidden',
)
core = declare_dependency(
  link_with: [core_library, simd_library, cuda_library],
  include_directories: includes,
  dependencies: [core_dependencies, cuda.partial_dependency(link_args: true)],
)

doctor_library = static_library(
  'roundel_doctor',
  'doctor/allreduce_check.cpp',
  'doctor/main.cpp',
  dependencies: core.partial_dependency(compile_args: true, includes: true),
)

if get_option('library')
  api_library = shared_library(
    'roundel',
    'api/optimizer.cpp',
    'api/roundel.cpp',
    dependencies: core,
    gnu_symbol_visibility: 'inlineshidden',
    version: meson.project_version(),
    install: true,
  )
  install_headers(
    ops_headers,
    'include/roundel/eigen.hpp',
    'include/roundel/optimizer.hpp',
    'include/roundel/roundel.hpp',
    subdir: 'roundel',
  )
  import('pkgconfig').generate(
    name: 'roundel',
    description: 'Allreduce runtime for data-parallel training',
    libraries: ['-L${libdir}', '-lroundel'],
  )
endif
