// The part of XLA's foreign function interface that we use, declared here so that no build depends
// on a release. Its major version 0 only ever appends to these structs.
// The tests' abi.cpp checks them against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::compiled::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMetadataExtension = 1;

/// XLA_FFI_DataType, for each of kDTypes.
#define ROUNDEL_XLA_DTYPES 1, 2, 6, 3, 7, 4, 8, 5, 9, 10, 16, 11, 12, 15, 18

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

/// The fields with which most of the structs below begin.
struct Header {
  std::size_t struct_size;
  Extension* extension;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};

struct StreamArguments {
  Header header;
  void* context;
  void* stream;
};

struct Error;

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorArguments*);
  void* get_message;
  void* destroy_error;
  void* register_handler;
  Error* (*get_stream)(StreamArguments*);
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  std::int64_t rank;
  std::int64_t* dims;
};

struct Buffers {
  Header header;
  std::int64_t size;
  int* types;
  Buffer** buffers;
};

struct Bytes {
  const char* data;
  std::size_t size;
};

struct Attributes {
  Header header;
  std::int64_t size;
  int* types;
  Bytes** names;
  void** values;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace roundel::compiled::xla
