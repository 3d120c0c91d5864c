from roundel._horovod.launch import run

__all__ = ["run"]
