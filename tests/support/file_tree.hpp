// A fake file system for tests of code that reads /sys, /proc or /dev.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace roundel::test {

/// A temporary folder with the given files. The destructor removes it.
struct FileTree {
  FileTree(std::initializer_list<std::pair<std::string, std::string>> files) {
    for (const auto& [name, text] : files) {
      create_directories((root / name).parent_path());
      std::ofstream(root / name) << text << '\n';
    }
  }
  FileTree(const FileTree&) = delete;
  FileTree& operator=(const FileTree&) = delete;
  ~FileTree() { remove_all(root); }

  std::filesystem::path root =
      std::filesystem::temp_directory_path() / ("roundel-tree-" + std::to_string(getpid()));
};

}  // namespace roundel::test
