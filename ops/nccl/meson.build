gpu_sources = files(
  'communicator.cpp',
  'device.cpp',
  'lone_backend.cpp',
  'nccl_backend.cpp',
  'nccl_library.cpp',
  'packing.cpp',
  'pipeline.cpp',
  'staged_backend.cpp',
  'staging.cpp',
  'stream.cpp',
  'wire.cpp',
)

has_cuda = false
if not get_option('cuda').disabled()
  # Meson's own CUDA support cannot fall back when nvcc is there but unusable, and misses PyPI's.
  search = run_command(
    import('python').find_installation(),
    files('find_cuda.py'),
    get_option('gpu_architectures'),
    check: false,
  )
  has_cuda = search.returncode() == 0
  if not has_cuda and (get_option('cuda').enabled() or get_option('gpu_architectures') != [])
    error('Roundel cannot be built for GPUs: ' + search.stderr().strip())
  elif not has_cuda
    warning('Building for CPUs only: ' + search.stderr().strip())
  endif
endif

if not has_cuda
  cuda_sources = files('no_cuda.cpp')
  cuda = declare_dependency()
  summary('CUDA', false)
  subdir_done()
endif

toolkit = search.stdout().strip().split('\n')
nvcc = toolkit[0]
architectures = toolkit[3].split(',')
summary({'CUDA': nvcc, 'GPU architectures': toolkit[3]})

# The last one also goes in as PTX, which the driver compiles for GPUs yet to come.
targets = ['-gencode=arch=compute_@0@,code=compute_@0@'.format(architectures[-1])]
foreach architecture : architectures
  targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
kernels = custom_target(
  input: 'kernels/entry_points.cu',
  output: 'kernels.o',
  depfile: 'kernels.d',
  command: [
    nvcc,
    ['-std=c++17', '-O3', '--fmad=false', '--threads=0', targets],
    ['-allow-unsupported-compiler', '-Wno-deprecated-gpu-targets'],
    '-Xfatbin=-compress-all',  # the driver unpacks only the code for the GPU that it has
    get_option('werror') ? ['-Werror=all-warnings'] : [],
    '-Xcompiler=-fPIC,-fvisibility=hidden',
    ['-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'ops/include'],
    ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  ],
)

cuda_sources = [files('cuda_api.cpp'), kernels]
cuda = declare_dependency(
  compile_args: [
    toolkit[1] == '/usr/include' ? [] : ['-isystem' + toolkit[1]],
    '-DROUNDEL_CUDA_ARCHITECTURES="@0@"'.format(toolkit[3]),
  ],
  # Hidden, so that our copy of the runtime and the framework's never take each other's calls.
  link_args: [toolkit[2], '-Wl,--exclude-libs=libcudart_static.a', '-lrt'],
)
