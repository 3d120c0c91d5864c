launcher_dependencies = [common, libraries['cli11'], libraries['json'], libraries['yaml']]

is_for_debugging = get_option('optimization') == '0' or get_option('b_sanitize').contains('address')

# This is loaded into mpirun, which has no sanitizer and may have another C++ library.
loopback_library = shared_module(
  'roundel_loopback',
  'loopback/bind.cpp',
  override_options: ['b_sanitize=none', 'unity=off'],
)
loopback_bytes = custom_target(
  input: 'loopback/embed.s',
  output: 'loopback_bytes.o',
  depends: loopback_library,
  command: [compiler.cmd_array(), '-Wa,-I@OUTDIR@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
)

# It links neither MPI nor CUDA, so that it can explain why those do not load.
launcher_library = static_library(
  'roundel_launcher',
  'check_build.cpp',
  'experiments/logs.cpp',
  'experiments/metrics.cpp',
  'experiments/results.cpp',
  'experiments/resumption.cpp',
  'experiments/scale.cpp',
  'experiments/sources.cpp',
  'experiments/sweep.cpp',
  'experiments/sweep_state.cpp',
  'experiments/trial_queue.cpp',
  'experiments/worker.cpp',
  'input/allocation.cpp',
  'input/command_line.cpp',
  'input/config_file.cpp',
  'input/flags.cpp',
  'input/help.cpp',
  'input/host_names.cpp',
  'input/hosts.cpp',
  'input/script.cpp',
  'input/spelling.cpp',
  'input/text_file.cpp',
  'input/trial_file.cpp',
  'input/trials.cpp',
  'input/tuning.cpp',
  'input/words.cpp',
  'installation.cpp',
  'job/connection_set.cpp',
  'job/console.cpp',
  'job/descriptor_budget.cpp',
  'job/exit_summary.cpp',
  'job/job.cpp',
  'job/line_merger.cpp',
  'job/listener.cpp',
  'job/mpi_launcher_process.cpp',
  'job/output_files.cpp',
  'job/protocol.cpp',
  'job/rank_status_table.cpp',
  'job/relay.cpp',
  'job/rendezvous.cpp',
  'job/stderr_tail.cpp',
  'local.cpp',
  'loopback/preload.cpp',
  'plan/command.cpp',
  'plan/job_environment.cpp',
  'plan/layout.cpp',
  'plan/mpi_launcher.cpp',
  'rank/file_watch.cpp',
  'rank/milestone_socket.cpp',
  'rank/setup.cpp',
  'rank/supervisor.cpp',
  'rank/task.cpp',
  'recovery/elastic_hosts.cpp',
  'recovery/host_pool.cpp',
  'recovery/policy.cpp',
  'recovery/restarts.cpp',
  'recovery/state_folder.cpp',
  'report.cpp',
  'run.cpp',
  'runner.cpp',
  'system/descriptor.cpp',
  'system/hardware.cpp',
  'system/network.cpp',
  'system/process.cpp',
  'system/process_tree.cpp',
  loopback_bytes,
  dependencies: launcher_dependencies,
  # Nothing here is hot, and CLI11 and nlohmann-json are slow to optimise.
  override_options: ['optimization=' + (is_for_debugging ? '0' : '1')],
)
launcher = declare_dependency(link_with: launcher_library, dependencies: launcher_dependencies)

roundel_command = executable('roundel', 'main.cpp', dependencies: launcher, install: true)
# The launcher looks for this in its own folder.
executable('roundel-doctor', link_whole: doctor_library, dependencies: core, install: true)
