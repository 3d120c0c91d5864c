from roundel._basics import *  # noqa: F403
