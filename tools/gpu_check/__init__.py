"""tools/gpu-check: a folder of checks that runs on a GPU host with no network or compiler."""
