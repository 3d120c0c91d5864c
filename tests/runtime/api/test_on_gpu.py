"""The C++ interface on device pointers, with the simulated GPU."""

from support import launch


def test_the_cpp_interface_follows_a_stream(tmp_path):
    program = (
        launch.ROOT / "build/cpp/tests/api_tests",
        "--no-skip",
        "--no-colors",
        "--test-case=*on a GPU*",
    )
    variables = launch.simulating_gpus(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0,1"}
    output = launch.succeed(["mpirun", "-np", 2, *program], variables)
    assert output.count("1 passed | 0 failed") == 2
