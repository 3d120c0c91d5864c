project(
  'roundel',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'b_ndebug=if-release',
    'warning_level=2',
    # Most of a file's time, in the compiler and in clang-tidy, goes on the headers that all share.
    # So names that are private to a file must differ within a target.
    'unity=on',
    'unity_size=32',
  ],
)

compiler = meson.get_compiler('cpp')
if host_machine.system() != 'linux'
  error('Roundel runs on Linux only.')
endif
if not compiler.has_header_symbol('coroutine', 'std::suspend_always', args: '-std=c++20')
  error('Roundel needs a C++20 compiler: g++ 12 or clang 14, or newer. Name one in CXX.')
endif

add_project_arguments(
  '-DROUNDEL_VERSION="@0@"'.format(meson.project_version()),
  # A fused multiply-add rounds differently, and results must not depend on the CPU.
  '-ffp-contract=off',
  # So that a wheel does not need fmt's library.
  '-DFMT_HEADER_ONLY',
  language: 'cpp',
)
if compiler.get_id() == 'gcc'
  # g++ mistakes the files of a unity build for headers.
  add_project_arguments('-Wno-subobject-linkage', language: 'cpp')
endif
if compiler.get_id() == 'gcc' and compiler.version().version_compare('<13')
  # g++ 12 reports these wrongly inside std::string and fmt.
  add_project_arguments('-Wno-restrict', '-Wno-stringop-overflow', language: 'cpp')
endif

# Every missing library is named at once: [pkg-config name, version, Debian, conda-forge].
wanted = {
  'highway': ['libhwy', '>=1.0.3', 'libhwy-dev', 'libhwy'],
  'fmt': ['fmt', '>=9', 'libfmt-dev', 'fmt'],
  'eigen': ['eigen3', '>=3.4', 'libeigen3-dev', 'eigen'],
  'hwloc': ['hwloc', '>=2.1', 'libhwloc-dev', 'libhwloc'],
  'json': ['nlohmann_json', '>=3.10', 'nlohmann-json3-dev', 'nlohmann_json'],
  'cli11': ['CLI11', '>=2.1', 'libcli11-dev', 'cli11'],
  'yaml': ['yaml-cpp', '>=0.7', 'libyaml-cpp-dev', 'yaml-cpp'],
}
if get_option('python')
  wanted += {'dlpack': ['', '', 'libdlpack-dev', 'dlpack']}
endif
if get_option('tests')
  wanted += {'doctest': ['doctest', '>=2.4.9', 'doctest-dev', 'doctest']}
endif

libraries = {}
missing_debian = []
missing_conda = []
if not find_program('pkg-config', required: false).found()
  missing_debian += 'pkg-config'
  missing_conda += 'pkg-config'
endif
foreach key, spec : wanted
  if key == 'dlpack'
    # It is one header, with no pkg-config file. Releases before 0.5 lack this name.
    has_dlpack = compiler.has_header_symbol('dlpack/dlpack.h', 'kDLCUDAHost')
    found = has_dlpack ? declare_dependency() : dependency('', required: false)
  elif key == 'doctest' and compiler.has_header('doctest/doctest.h')
    found = declare_dependency()  # Debian 13 ships no pkg-config file for it
  else
    # A wheel should need only hwloc. Where there is no static yaml-cpp, Meson takes the shared one.
    found = dependency(
      spec[0],
      version: spec[1],
      required: false,
      include_type: 'system',
      static: key == 'yaml',
    )
  endif
  # conda-forge's hwloc.pc requires libxml2's, which is not installed with it. The flag came with 2.1.
  if key == 'hwloc' and not found.found()
    if compiler.has_header_symbol('hwloc.h', 'HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED')
      found = compiler.find_library('hwloc', required: false)
    endif
  endif
  libraries += {key: found}
  if not found.found()
    missing_debian += spec[2]
    missing_conda += spec[3]
  endif
endforeach
if missing_debian.length() > 0
  error(
    'Roundel needs system packages that are missing or too old.\n'
    + '  On Debian or Ubuntu:  sudo apt-get install @0@\n'.format(' '.join(missing_debian))
    + '  With conda:           conda install -c conda-forge @0@'.format(' '.join(missing_conda)),
  )
endif

includes = include_directories('.', 'ops/include', 'runtime/include')

subdir('common')
subdir('ops')
subdir('runtime')
subdir('launcher')
if get_option('python')
  subdir('bindings')
endif
if get_option('tests')
  subdir('tests')
endif
