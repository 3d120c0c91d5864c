#!/usr/bin/env bash
# Checks Roundel on this host's GPUs: see `run --help`. PYTHON names the Python that has PyTorch.
set -euo pipefail
bundle=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}
if [[ $bundle == *:* ]]; then
  echo "error: $bundle has a colon, and so cannot go on the PATH; move the bundle" >&2
  exit 2
fi
if ! command -v "$python" >/dev/null; then
  echo "error: there is no $python; set PYTHON to the Python that has PyTorch" >&2
  exit 2
fi
# shellcheck source=tools/gpu_check/activate.sh
source "$bundle/activate"
export PYTHONPATH=$bundle:$PYTHONPATH
exec "$python" "$bundle/gpu_check/__main__.py" "$@"
