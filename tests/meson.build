test_dependencies = [libraries['doctest'], libraries['eigen']]
# Test cases take longer to optimise than to run. Their hot loops are in the support libraries.
unoptimised = ['optimization=0']
source_dir = '-DROUNDEL_SOURCE_DIR="@0@"'.format(meson.project_source_root())
doctest_main = static_library(
  'doctest_main',
  'support/main.cpp',
  dependencies: test_dependencies,
  override_options: unoptimised,
)

simulated_gpu = static_library(
  'simulated_gpu',
  'support/simulated_gpu/graph.cpp',
  'support/simulated_gpu/memory.cpp',
  'support/simulated_gpu/nccl_arithmetic.cpp',
  'support/simulated_gpu/nccl_kernel.cpp',
  'support/simulated_gpu/run_kernel.cpp',
  'support/simulated_gpu/simulated_gpu.cpp',
  'support/simulated_gpu/simulated_nccl.cpp',
  include_directories: includes,
  dependencies: [libraries['eigen'], libraries['fmt']],
  gnu_symbol_visibility: 'inlineshidden',
)
test_support = static_library(
  'test_support',
  'ops/conformance/conformance.cpp',
  'runtime/gpu/stream_stress.cpp',
  'runtime/reducer/simulation.cpp',
  'support/gpu_program.cpp',
  'support/gpu_world.cpp',
  'support/oracle.cpp',
  'support/thread_world.cpp',
  dependencies: [core, test_dependencies],
  link_with: simulated_gpu,
)

# Ranks are threads here, and there is no MPI.
unit_tests = executable(
  'unit_tests',
  'common/test_host.cpp',
  'common/test_mpi_search.cpp',
  'common/test_settings.cpp',
  'ops/adasum/test_adasum.cpp',
  'ops/conformance/test_conformance.cpp',
  'ops/conformance/test_conformance_gpu.cpp',
  'ops/cpu/test_reduce.cpp',
  'ops/mpi/test_oob_endpoint.cpp',
  'ops/nccl/test_kernels.cpp',
  'ops/net/test_rails.cpp',
  'ops/net/test_schedule.cpp',
  'ops/net/test_sockets.cpp',
  'ops/shm/test_shm.cpp',
  'ops/test_buffer_pool.cpp',
  'ops/test_task.cpp',
  'runtime/api/test_persistent.cpp',
  'runtime/api/test_runtime.cpp',
  'runtime/base/test_backoff.cpp',
  'runtime/base/test_rank_set.cpp',
  'runtime/doctor/test_doctor.cpp',
  'runtime/execution/test_fusion.cpp',
  'runtime/execution/test_join.cpp',
  'runtime/gpu/test_gpu.cpp',
  'runtime/gpu/test_gpu_failures.cpp',
  'runtime/gpu/test_graphs.cpp',
  'runtime/gpu/test_launches.cpp',
  'runtime/gpu/test_step_counts.cpp',
  'runtime/gpu/test_launch_order.cpp',
  'runtime/negotiation/test_negotiation.cpp',
  'runtime/p2p/test_messages.cpp',
  'runtime/reducer/test_random_programs.cpp',
  'runtime/reducer/test_reducer.cpp',
  'runtime/startup/test_startup.cpp',
  'runtime/trace/test_trace.cpp',
  'runtime/watchdog/test_watchdog.cpp',
  'support/test_simulated_gpu.cpp',
  '../runtime/doctor/allreduce_check.cpp',
  cpp_args: source_dir,
  dependencies: [core, test_dependencies],
  link_with: [doctest_main, test_support],
  override_options: unoptimised,
)
# The cases of these files mostly sleep, so they run beside the others.
sleepers = '*/test_watchdog.cpp,*/test_messages.cpp,*/test_gpu_failures.cpp'
foreach name, filter : {'unit': '--source-file-exclude=', 'timeouts': '--source-file='}
  arguments = ['--test-case-exclude=conformance*,races*', filter + sleepers]
  test(name, unit_tests, args: arguments, timeout: 600)
endforeach
test('conformance', unit_tests, args: '--test-case=conformance*', timeout: 600)
if not get_option('b_sanitize').contains('thread')
  test('races on purpose', unit_tests, args: '--test-case=races*', timeout: 600)
endif

if not get_option('b_sanitize').contains('thread')  # the simulation has only one thread
  scale_tests = executable(
    'scale_tests',
    'runtime/negotiation/test_scale.cpp',
    'runtime/watchdog/test_scale.cpp',
    dependencies: [core, test_dependencies],
    link_with: doctest_main,
  )
  test('27,600 simulated ranks', scale_tests, timeout: 600)
endif

# tools/bench builds and runs this.
simgrid = dependency('simgrid', required: false, include_type: 'system')
if simgrid.found()
  executable(
    'simulated_cluster',
    '../tools/benchmark/simulated_cluster.cpp',
    dependencies: [core, simgrid],
    build_by_default: false,
  )
endif

if has_cuda
  # PyTorch's NCCL if it is installed, since that is the one which gets used, or else the system's.
  torchs_nccl = run_command(
    import('python').find_installation(),
    '-c', 'import nvidia.nccl; print(*nvidia.nccl.__path__, end="")',
    check: false,
  ).stdout()
  nccl_args = ['-DNCCL_LIBRARY="libnccl.so.2"']
  if torchs_nccl != ''
    nccl_args = [
      '-I' + torchs_nccl / 'include',  # ahead of the toolkit's
      '-DNCCL_LIBRARY="@0@/lib/libnccl.so.2"'.format(torchs_nccl),
    ]
  endif
  nccl = declare_dependency(compile_args: nccl_args)
  if compiler.has_header('nccl.h', dependencies: [nccl, cuda])
    nccl_abi_tests = executable(
      'nccl_abi_tests',
      'ops/nccl/test_nccl_abi.cpp',
      dependencies: [nccl, cuda, core, test_dependencies],
      link_with: doctest_main,
    )
    test('NCCL interface', nccl_abi_tests)
  endif
endif

# The rest have a process for each rank, or load an MPI that ThreadSanitizer cannot follow.
if get_option('b_sanitize').contains('thread')
  subdir_done()
endif

subdir('launcher')

mpi_environment = {
  # Open MPI leaks. The tests above cover our own allocations.
  'LSAN_OPTIONS': 'detect_leaks=0',
  # The supervisors inherit the library that keeps mpirun on loopback, which then precedes ASan's.
  'ASAN_OPTIONS': 'halt_on_error=1:abort_on_error=1:verify_asan_link_order=0',
}

conformance_processes = executable(
  'conformance_processes',
  'ops/conformance/test_conformance_processes.cpp',
  dependencies: [core, test_dependencies],
  link_with: [doctest_main, test_support],
  override_options: unoptimised,
)
foreach transport, flag : {'MPI': '--mpi', 'Unix sockets': '--no-mpi'}
  test(
    'conformance over ' + transport,
    roundel_command,
    args: ['run', flag, '-np', '5', conformance_processes],
    env: mpi_environment,
    is_parallel: false,
    timeout: 600,
  )
endforeach

# tools/gpu-check runs these, and the Python tests preload the library.
gpu_checks = static_library(
  'gpu_checks',
  '../tools/gpu_check/native/collectives.cpp',
  '../tools/gpu_check/native/kernels.cpp',
  '../tools/gpu_check/native/overhead.cpp',
  dependencies: [core, test_dependencies],
)
simulated_process = static_library(
  'simulated_process',
  'support/simulated_gpu/preload.cpp',
  include_directories: includes,
  dependencies: libraries['fmt'],
  link_with: simulated_gpu,
  gnu_symbol_visibility: 'inlineshidden',
)
shared_library('preloaded_gpu', link_whole: simulated_process)
shared_library('nvidia-ml', 'support/simulated_gpu/nvml.cpp', soversion: 1)
foreach name, simulation : {'gpu_checks': [], 'simulated_gpu_checks': [simulated_process]}
  executable(
    name,
    dependencies: core,
    link_whole: [gpu_checks, simulation],
    link_with: [doctest_main, test_support],
  )
endforeach

executable('simulated_doctor', dependencies: core, link_whole: [doctor_library, simulated_process])

if get_option('library')
  api_tests = executable(
    'api_tests',
    'runtime/api/test_allocations.cpp',
    'runtime/api/test_api.cpp',
    'runtime/api/test_optimizer.cpp',
    include_directories: includes,
    dependencies: [test_dependencies, dependency('dl')],
    link_with: [doctest_main, api_library],
    override_options: unoptimised,
  )
  test('C++ interface alone', api_tests, timeout: 120)
  test(
    'C++ interface on 3 ranks',
    roundel_command,
    args: ['run', '-np', '3', api_tests],
    env: mpi_environment,
    timeout: 120,
  )
endif
