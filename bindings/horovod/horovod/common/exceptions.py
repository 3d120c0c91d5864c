from roundel._basics import HorovodInternalError
from roundel._horovod.exceptions import HorovodVersionMismatchError
from roundel._recovery.state import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
