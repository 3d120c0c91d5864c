"""The parts of Horovod that only the roundel-horovod distribution exports."""

from roundel._basics import CollectiveError

VERSION = "0.28.1"  # the release whose interface this is

# The scripts around a Horovod program may search its logs for Horovod's name of this class.
CollectiveError.__name__ = CollectiveError.__qualname__ = "HorovodInternalError"
