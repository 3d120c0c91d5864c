// Holds our declarations of TensorFlow's and XLA's C interfaces to their real headers. To compile
// is to pass.
#include <tensorflow/c/kernels.h>
#include <tensorflow/c/ops.h>

#include <array>
#include <cstddef>
#include <type_traits>

#include "bindings/native/compiled/tensorflow_abi.hpp"
#include "bindings/native/compiled/xla_abi.hpp"
#include "xla/ffi/api/c_api.h"

namespace roundel::compiled::tf {

/// A type as it is passed, whatever its name.
template <typename T>
struct Passed {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <>
struct Passed<TF_StringView> {
  using Type = StringView;
};
template <>
struct Passed<TF_Bool> {
  using Type = bool;
};
template <typename T>
struct Passed<const T*> : Passed<T*> {};
template <typename Result, typename... Arguments>
struct Passed<Result(Arguments...)> {
  using Type = typename Passed<Result>::Type(typename Passed<Arguments>::Type...);
};

#define ROUNDEL_COMPARE(name, ...) \
  static_assert(std::is_same_v<Passed<decltype(TF_##name)>::Type, Passed<__VA_ARGS__>::Type>);
ROUNDEL_TF_FUNCTIONS(ROUNDEL_COMPARE)

static_assert(offsetof(TF_StringView, len) == offsetof(StringView, size));
static_assert(std::array{ROUNDEL_TF_DTYPES} ==
              std::array<int, 15>{TF_BOOL, TF_INT8, TF_UINT8, TF_INT16, TF_UINT16, TF_INT32,
                                  TF_UINT32, TF_INT64, TF_UINT64, TF_HALF, TF_BFLOAT16, TF_FLOAT,
                                  TF_DOUBLE, TF_COMPLEX64, TF_COMPLEX128});

}  // namespace roundel::compiled::tf

namespace roundel::compiled::xla {

#define ROUNDEL_SAME(ours, our_field, theirs, their_field)                              \
  static_assert(offsetof(ours, our_field) == offsetof(XLA_FFI_##theirs, their_field) && \
                sizeof(ours::our_field) == sizeof(XLA_FFI_##theirs::their_field))

// NOLINTBEGIN(bugprone-sizeof-expression): some of the fields are pointers
ROUNDEL_SAME(Extension, type, Extension_Base, type);
ROUNDEL_SAME(Header, extension, CallFrame, extension_start);
ROUNDEL_SAME(Version, major, Api_Version, major_version);
ROUNDEL_SAME(Version, minor, Api_Version, minor_version);
ROUNDEL_SAME(Metadata, version, Metadata, api_version);
ROUNDEL_SAME(Metadata, traits, Metadata, traits);
ROUNDEL_SAME(MetadataExtension, metadata, Metadata_Extension, metadata);
ROUNDEL_SAME(ErrorArguments, message, Error_Create_Args, message);
ROUNDEL_SAME(ErrorArguments, code, Error_Create_Args, errc);
ROUNDEL_SAME(StreamArguments, context, Stream_Get_Args, ctx);
ROUNDEL_SAME(StreamArguments, stream, Stream_Get_Args, stream);
ROUNDEL_SAME(Api, version, Api, api_version);
ROUNDEL_SAME(Api, create_error, Api, XLA_FFI_Error_Create);
ROUNDEL_SAME(Api, get_stream, Api, XLA_FFI_Stream_Get);
ROUNDEL_SAME(Buffer, dtype, Buffer, dtype);
ROUNDEL_SAME(Buffer, data, Buffer, data);
ROUNDEL_SAME(Buffer, rank, Buffer, rank);
ROUNDEL_SAME(Buffer, dims, Buffer, dims);
ROUNDEL_SAME(Buffers, size, Args, size);
ROUNDEL_SAME(Buffers, buffers, Args, args);
ROUNDEL_SAME(Buffers, buffers, Rets, rets);
ROUNDEL_SAME(Bytes, data, ByteSpan, ptr);
ROUNDEL_SAME(Bytes, size, ByteSpan, len);
ROUNDEL_SAME(Attributes, values, Attrs, attrs);
ROUNDEL_SAME(CallFrame, api, CallFrame, api);
ROUNDEL_SAME(CallFrame, context, CallFrame, ctx);
ROUNDEL_SAME(CallFrame, arguments, CallFrame, args);
ROUNDEL_SAME(CallFrame, results, CallFrame, rets);
ROUNDEL_SAME(CallFrame, attributes, CallFrame, attrs);
// NOLINTEND(bugprone-sizeof-expression)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR);
static_assert(kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(std::array{ROUNDEL_XLA_DTYPES} ==
              std::array<int, 15>{XLA_FFI_DataType_PRED, XLA_FFI_DataType_S8, XLA_FFI_DataType_U8,
                                  XLA_FFI_DataType_S16, XLA_FFI_DataType_U16, XLA_FFI_DataType_S32,
                                  XLA_FFI_DataType_U32, XLA_FFI_DataType_S64, XLA_FFI_DataType_U64,
                                  XLA_FFI_DataType_F16, XLA_FFI_DataType_BF16, XLA_FFI_DataType_F32,
                                  XLA_FFI_DataType_F64, XLA_FFI_DataType_C64,
                                  XLA_FFI_DataType_C128});

}  // namespace roundel::compiled::xla
