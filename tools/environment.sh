# shellcheck shell=bash
# Set-up shared by the scripts in tools/ and .ci/run. Source it; each step is quick when repeated.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
# Meson uses ccache where there is one, and the wheel and the tests then compile the core once.
export CCACHE_DIR=$ROOT/build/ccache CCACHE_BASEDIR=$ROOT

say() { printf '\n== %s\n' "$*" >&2; }
die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Installs those of the given Debian packages that are missing, saying so first.
need_system_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu, so see to the equivalents of these yourself: $*"
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "system packages are missing. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing system packages with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# The command that installs Python packages. set_up_for_tests uses uv in its place.
INSTALLER=(python -m pip install)

# Installs tools/requirements/NAME.txt for each NAME, unless that very file has been installed.
need_python_packages() {
  local name missing=()
  for name in "$@"; do
    cmp -s "$ROOT/tools/requirements/$name.txt" "$VENV/$name.installed" || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  say "Installing Python packages into .venv, from tools/requirements: ${missing[*]}"
  local files=("${missing[@]/%/.txt}")
  "${INSTALLER[@]}" --quiet "${files[@]/#/--requirement=$ROOT/tools/requirements/}"
  for name in "${missing[@]}"; do
    cp "$ROOT/tools/requirements/$name.txt" "$VENV/$name.installed"
  done
}

# Prints the CUDA toolkit that the build would use, or fails.
find_cuda() { python "$ROOT/ops/nccl/find_cuda.py" 2>/dev/null; }

need_nvcc() {
  find_cuda >/dev/null && return
  say "Installing nvcc from PyPI into .venv"
  "${INSTALLER[@]}" --quiet 'cuda-toolkit[nvcc,cudart,cccl]>=13'
}

# Builds the two wheels and installs them, if a source or the toolkit has changed since the last time.
install_roundel() {
  local stamp=$VENV/roundel.installed sources
  sources=$(cd "$ROOT" && find meson.build meson_options.txt pyproject.toml common ops runtime \
    bindings launcher -type f -not -path '*/__pycache__/*' -print0 | sort -z | xargs -0 sha256sum | sha256sum)
  sources+=$(find_cuda || true)
  [[ -f $stamp && $(<"$stamp") == "$sources" ]] && return
  say "Building Roundel (a few minutes the first time)"
  python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    --config-settings=build-dir="$ROOT/build/wheel" "$ROOT" "$ROOT/bindings/horovod"
  echo "$sources" >"$stamp"
}

# For tests and benchmarks. Unless told otherwise, it refuses root, more ranks than cores, and a
# machine without ssh.
need_open_mpi() {
  need_system_packages libopenmpi-dev openmpi-bin
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  command -v ssh >/dev/null || export OMPI_MCA_plm_rsh_agent=false
}

# Leaves .venv active, with the tools and libraries that building Roundel needs.
activate_venv() {
  need_system_packages g++ pkg-config python3-dev python3-venv libhwy-dev libfmt-dev libeigen3-dev \
    libcli11-dev libyaml-cpp-dev nlohmann-json3-dev libhwloc-dev libdlpack-dev
  if [[ ! -x $VENV/bin/pip ]]; then
    say "Creating the virtual environment .venv"
    python3 -m venv "$VENV"
  fi
  export VIRTUAL_ENV=$VENV PATH=$VENV/bin:$PATH
  need_python_packages build
}

# Leaves .venv active, with Roundel built from this checkout and what the example needs.
set_up() {
  activate_venv
  need_python_packages quickstart
  if command -v nvidia-smi >/dev/null; then need_nvcc; fi
  install_roundel
}

# The same, with what it takes to build and run the tests. They compile the kernels, GPU or not.
set_up_for_tests() {
  need_system_packages ccache doctest-dev git iproute2
  need_open_mpi
  activate_venv
  # The frameworks are gigabytes. uv unpacks them in a fraction of pip's time, and leaves it to
  # Python to compile the few files that get imported.
  [[ -x $VENV/bin/uv ]] || python -m pip install --quiet uv
  local INSTALLER=(uv pip install)
  unset PYTHONDONTWRITEBYTECODE
  need_python_packages quickstart test frameworks manual
  need_nvcc
  install_roundel
}

# What the tests marked `external` need from the system. Slurm and munge bring services with them.
need_external_packages() {
  need_system_packages chromium-headless-shell debootstrap fonts-dejavu-core libmpich-dev mpich \
    munge slurm-wlm
}

# Sets build/NAME up for the C++ library and tests. Further arguments go to `meson setup`.
configure_cpp() {
  local build=$ROOT/build/$1
  shift
  [[ -f $build/build.ninja ]] || meson setup "$build" "$ROOT" -Dcuda=enabled "$@"
}

# The same, and builds all of it.
build_cpp() {
  configure_cpp "$@"
  ninja -C "$ROOT/build/$1" --quiet
}

# Runs the tests that build_cpp has built in build/NAME.
run_cpp_tests() {
  meson test -C "$ROOT/build/$1" --no-rebuild --print-errorlogs
}
