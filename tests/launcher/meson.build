launcher_tests = executable(
  'launcher_tests',
  'test_allocation.cpp',
  'test_experiments.cpp',
  'test_hosts.cpp',
  'test_job_parts.cpp',
  'test_options.cpp',
  'test_pinning.cpp',
  'test_plans.cpp',
  'test_recovery.cpp',
  'test_screen.cpp',
  cpp_args: source_dir,
  dependencies: [launcher, libraries['doctest']],
  link_with: doctest_main,
  override_options: unoptimised,
)
test('launcher', launcher_tests, timeout: 300)
