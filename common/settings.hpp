// The ROUNDEL_* environment variables. A test checks docs/settings.md against setting_table().
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "common/environment.hpp"

namespace roundel {

/// The values of the settings. Switches are 0 or 1, and a choice is the index of its word.
/// Immutable once read.
struct Settings {
  std::size_t fusion_threshold = 0;
  std::size_t cache_capacity = 0;
  std::size_t bucket_size = 0;
  std::size_t replica_check_steps = 0;
  std::size_t shared_memory = 0;
  std::size_t shm_chunk_size = 0;
  std::size_t mpi_chunk_size = 0;
  std::size_t gpu_path = 0;
  std::size_t gpu_buffer_size = 0;
  std::size_t nccl_ring = 0;
  std::size_t nccl_half_sums = 0;
  std::size_t deadlock_seconds = 0;
  std::size_t unresponsive_seconds = 0;
  std::size_t stall_check_seconds = 0;
  std::size_t stall_shutdown_seconds = 0;
  std::size_t stall_check_disable = 0;
  std::size_t grace_seconds = 0;
  std::size_t start_timeout = 0;
  std::size_t mpi_threads_disable = 0;
  std::size_t take_over = 0;
  std::size_t log_level = 0;
  std::size_t log_hide_time = 0;
  std::size_t timeline_mark_cycles = 0;
  std::string mpi_library;
  std::string timeline;
  std::string report;

  /// What is wrong with the environment. A field with a bad value holds its default.
  std::vector<std::string> errors;
  std::vector<std::string> warnings;

  static Settings read(const Environment& environment);
};

inline constexpr std::array<std::string_view, 6> kLogLevels{"trace",   "debug", "info",
                                                            "warning", "error", "fatal"};

/// Which back end carries GPU tensors.
enum class GpuPath : std::uint8_t { kAuto, kNccl, kHost };
inline constexpr std::array<std::string_view, 3> kGpuPaths{"auto", "nccl", "host"};

/// Which back ends of torch.distributed Roundel stands in for. Each includes those before it.
inline constexpr std::array<std::string_view, 3> kTakeOvers{"none", "gloo", "nccl"};

/// One setting's name, type, default, limits and help.
struct SettingInfo {
  enum class Type : std::uint8_t { kSize, kCount, kSwitch, kChoice, kPath };

  std::string_view name;  // without ROUNDEL_ or HOROVOD_
  std::size_t Settings::*field;
  Type type;
  std::string_view fallback;
  std::size_t least;
  std::size_t most;
  bool must_agree;  // across ranks; for a path, only on whether one is set
  std::string_view help;
  std::span<const std::string_view> choices{};
  std::string Settings::*path = nullptr;  // in place of `field`
};

std::span<const SettingInfo> setting_table();

}  // namespace roundel
