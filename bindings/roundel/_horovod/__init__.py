"""The parts of Horovod that only the roundel-horovod distribution exports."""

VERSION = "0.28.1"  # the release whose interface this is
