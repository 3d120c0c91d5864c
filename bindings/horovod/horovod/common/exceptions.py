from roundel._basics import HorovodInternalError
from roundel._horovod.exceptions import HorovodVersionMismatchError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
