// The launcher's two exceptions. main() turns each into a message and an exit status.
#pragma once

#include <stdexcept>

namespace roundel::launcher {

/// A flag, file or variable is wrong, and nothing has been started. The exit status is 2.
class BadInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The input is right, but this system cannot carry it out. The exit status is 1.
class LaunchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace roundel::launcher
