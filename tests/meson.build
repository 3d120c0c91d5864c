test_dependencies = [libraries['doctest'], libraries['eigen']]
doctest_main = static_library('doctest_main', 'support/main.cpp', dependencies: test_dependencies)
test_support = static_library(
  'test_support',
  'runtime/conformance.cpp',
  'support/oracle.cpp',
  'support/thread_world.cpp',
  dependencies: [core, test_dependencies],
)

# Ranks are threads here, and there is no MPI.
unit_tests = executable(
  'unit_tests',
  'ops/test_reduce.cpp',
  'ops/test_shm.cpp',
  'ops/test_task.cpp',
  'runtime/test_conformance.cpp',
  'runtime/test_fusion.cpp',
  'runtime/test_negotiation.cpp',
  'runtime/test_runtime.cpp',
  'runtime/test_settings.cpp',
  cpp_args: '-DROUNDEL_SOURCE_DIR="@0@"'.format(meson.project_source_root()),
  dependencies: [core, test_dependencies],
  link_with: [doctest_main, test_support],
)
test('unit', unit_tests, args: '--test-case-exclude=conformance*', timeout: 600)
test('conformance', unit_tests, args: '--test-case=conformance*', timeout: 600)

if not get_option('mpi')
  subdir_done()
endif

mpirun = find_program('mpirun')
mpi_environment = {
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
  'OMPI_MCA_plm_rsh_agent': 'false',
  'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe',
  # Open MPI leaks. The tests above cover our own allocations.
  'LSAN_OPTIONS': 'detect_leaks=0',
}

conformance_mpi = executable(
  'conformance_mpi',
  'runtime/test_conformance_mpi.cpp',
  dependencies: [instance, test_dependencies],
  link_with: [doctest_main, test_support],
)
test(
  'conformance over MPI',
  mpirun,
  args: ['-np', '5', conformance_mpi],
  env: mpi_environment,
  is_parallel: false,
  timeout: 600,
)

if get_option('library')
  api_tests = executable(
    'api_tests',
    'runtime/test_api.cpp',
    include_directories: includes,
    dependencies: test_dependencies,
    link_with: [doctest_main, api_library],
  )
  test('C++ interface alone', api_tests, timeout: 120)
  test(
    'C++ interface on 3 ranks',
    mpirun,
    args: ['-np', '3', api_tests],
    env: mpi_environment,
    timeout: 120,
  )
endif
