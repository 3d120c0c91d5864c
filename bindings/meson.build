python = import('python').find_installation(pure: false)
python_headers = python.dependency(required: false, include_type: 'system')
if not python_headers.found() or not compiler.has_header('Python.h', dependencies: python_headers)
  error('Roundel needs Python\'s headers. On Debian or Ubuntu:  sudo apt-get install python3-dev')
endif

# nanobind ships as source in a Python package, and is compiled into each extension.
nanobind_root = run_command(
  python,
  '-c', 'import nanobind, os; print(os.path.dirname(nanobind.__file__), end="")',
  check: true,
).stdout()
nanobind_headers = declare_dependency(
  compile_args: [
    '-isystem' + nanobind_root / 'include',
    '-isystem' + nanobind_root / 'ext/robin_map/include',
  ],
  dependencies: python_headers,
)
nanobind_library = static_library(
  'nanobind',
  configure_file(
    input: 'native/nanobind.cpp.in',
    output: 'nanobind.cpp',
    configuration: {'NANOBIND_ROOT': nanobind_root},
  ),
  cpp_args: ['-DNDEBUG', '-DNB_COMPACT_ASSERTIONS', '-fno-strict-aliasing'],
  dependencies: nanobind_headers,
  gnu_symbol_visibility: 'hidden',
  override_options: ['warning_level=0'],
)

python.extension_module(
  '_core',
  'native/collectives.cpp',
  'native/compiled/call.cpp',
  'native/compiled/completion_thread.cpp',
  'native/compiled/tensorflow.cpp',
  'native/compiled/xla.cpp',
  'native/module.cpp',
  'native/reducer/module.cpp',
  'native/reducer/parameter.cpp',
  'native/reducer/reducer.cpp',
  'native/streams.cpp',
  'native/tensor_import.cpp',
  'native/threads.cpp',
  'native/work.cpp',
  dependencies: [core, nanobind_headers],
  link_with: nanobind_library,
  subdir: 'roundel',
  install: true,
)
caches = run_command(
  python,
  '-c', 'import glob, os, sys; os.chdir(sys.argv[1]); print(*glob.glob("**/__pycache__", recursive=True))',
  meson.current_source_dir() / 'roundel',
  check: true,
).stdout().split()
install_subdir('roundel', install_dir: python.get_install_dir(), exclude_directories: caches)
python.install_sources('_roundel_autoload.py')
