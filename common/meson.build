# What the launcher and the runtime share: host topology, settings and launch variables.
common = declare_dependency(
  link_with: static_library(
    'roundel_common',
    'cpus.cpp',
    'environment.cpp',
    'gpus.cpp',
    'launch_info.cpp',
    'milestone.cpp',
    'mpi_search.cpp',
    'report_files.cpp',
    'settings.cpp',
    'text.cpp',
    'topology.cpp',
    include_directories: includes,
    dependencies: [libraries['fmt'], libraries['hwloc']],
    gnu_symbol_visibility: 'inlineshidden',
  ),
  include_directories: includes,
  dependencies: [libraries['fmt'], dependency('threads')],
)
