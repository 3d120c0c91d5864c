# What the runtime and the launcher both need to know of a host and of the process's origin.
host = declare_dependency(
  link_with: static_library(
    'roundel_host',
    'cpus.cpp',
    'environment.cpp',
    'gpus.cpp',
    'milestone.cpp',
    'origin.cpp',
    'report_files.cpp',
    'text.cpp',
    'topology.cpp',
    include_directories: includes,
    dependencies: [libraries['fmt'], libraries['hwloc']],
    gnu_symbol_visibility: 'inlineshidden',
  ),
  include_directories: includes,
  dependencies: [libraries['fmt'], dependency('threads')],
)
