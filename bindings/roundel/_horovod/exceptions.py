"""The exceptions of Horovod's that programs import in order to catch them."""

from roundel._recovery.state import HostsUpdatedInterrupt

__all__ = ["HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodVersionMismatchError(ImportError):
    """Horovod was built for another release of a framework. Roundel never raises it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but this is {version}", name=name)
        self.version = version
        self.installed_version = installed_version
