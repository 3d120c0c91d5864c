"""Those that programs import in order to catch them."""


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818 - Horovod's name
    """Horovod raises it when the hosts of an elastic job change."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Roundel never raises it, since one build serves every version of a framework."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but this is {version}", name=name)
        self.version = version
        self.installed_version = installed_version
