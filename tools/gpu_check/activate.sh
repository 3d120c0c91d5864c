# shellcheck shell=bash
# `source` this in bash to use the bundle's Roundel for jobs of your own.
ROUNDEL_SITE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/site
export PATH=$ROUNDEL_SITE/bin:$PATH
export PYTHONPATH=$ROUNDEL_SITE${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$ROUNDEL_SITE/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset ROUNDEL_SITE
