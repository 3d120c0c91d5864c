from roundel._horovod.launch import run_commandline

__all__ = ["run_commandline"]
