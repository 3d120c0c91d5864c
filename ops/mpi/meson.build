# Meson's own search passes over MPICH's wrapper, without a word, where Open MPI is installed too.
named = get_option('mpicxx')
wrapper = find_program(named == '' ? 'mpicxx' : named, required: named != '')
if not wrapper.found()
  mpi = dependency('mpi', language: 'cpp', required: false, include_type: 'system')
  subdir_done()
endif

mpi_compile_args = []
mpi_link_args = []
foreach word : run_command(wrapper, '-show', check: named != '').stdout().split()
  if word.startswith('-I') and word != '-I/usr/include'
    mpi_compile_args += '-isystem' + word.substring(2).strip('"')
  elif word.substring(0, 2) in ['-L', '-l'] or word.startswith('-Wl,')
    mpi_link_args += word.replace('"', '')
  endif
endforeach
mpi = declare_dependency(compile_args: mpi_compile_args, link_args: mpi_link_args)
if not compiler.has_header('mpi.h', dependencies: mpi)
  mpi = dependency('', required: false)
endif
