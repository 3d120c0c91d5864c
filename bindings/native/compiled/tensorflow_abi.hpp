// The part of TensorFlow's C API that we use, declared here so that no build depends on a release.
// The tests' abi.cpp checks it against the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): TensorFlow's own names
struct TF_AsyncOpKernelDoneCallback;
struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TSL_Status;
using TF_Status = TSL_Status;
struct TF_Tensor;
// NOLINTEND(readability-identifier-naming)

namespace roundel::compiled::tf {

struct StringView {
  const char* data;
  std::size_t size;
};

using Builder = TF_OpDefinitionBuilder;
using Construction = TF_OpKernelConstruction;
using Context = TF_OpKernelContext;
using Done = TF_AsyncOpKernelDoneCallback;
using ShapeFunction = void(TF_ShapeInferenceContext*, TF_Status*);

/// TF_DataType, for each of kDTypes.
#define ROUNDEL_TF_DTYPES 10, 6, 4, 5, 17, 3, 22, 9, 23, 19, 14, 1, 2, 8, 18

/// Each function's name after "TF_", and its type. Enumerations are ints.
#define ROUNDEL_TF_FUNCTIONS(X)                                                                  \
  X(NewStatus, TF_Status*())                                                                     \
  X(DeleteStatus, void(TF_Status*))                                                              \
  X(SetStatus, void(TF_Status*, int, const char*))                                               \
  X(GetCode, int(const TF_Status*))                                                              \
  X(Message, const char*(const TF_Status*))                                                      \
  X(DeleteTensor, void(TF_Tensor*))                                                              \
  X(TensorType, int(const TF_Tensor*))                                                           \
  X(TensorData, void*(const TF_Tensor*))                                                         \
  X(NumDims, int(const TF_Tensor*))                                                              \
  X(Dim, std::int64_t(const TF_Tensor*, int))                                                    \
  X(NewOpDefinitionBuilder, Builder*(const char*))                                               \
  X(OpDefinitionBuilderAddAttr, void(Builder*, const char*))                                     \
  X(OpDefinitionBuilderAddInput, void(Builder*, const char*))                                    \
  X(OpDefinitionBuilderAddOutput, void(Builder*, const char*))                                   \
  X(OpDefinitionBuilderSetIsStateful, void(Builder*, bool))                                      \
  X(OpDefinitionBuilderSetShapeInferenceFunction, void(Builder*, ShapeFunction*))                \
  X(ShapeInferenceContextSetUnknownShape, ShapeFunction)                                         \
  X(RegisterOpDefinition, void(Builder*, TF_Status*))                                            \
  X(NewAsyncKernelBuilder, TF_KernelBuilder*(const char*, const char*, void* (*)(Construction*), \
                                             void (*)(void*, Context*, Done*), void (*)(void*))) \
  X(KernelBuilder_Label, void(TF_KernelBuilder*, const char*))                                   \
  X(RegisterKernelBuilder, void(const char*, TF_KernelBuilder*, TF_Status*))                     \
  X(OpKernelConstruction_GetName, StringView(Construction*))                                     \
  X(OpKernelConstruction_GetAttrSize,                                                            \
    void(Construction*, const char*, std::int32_t*, std::int32_t*, TF_Status*))                  \
  X(OpKernelConstruction_GetAttrString,                                                          \
    void(Construction*, const char*, char*, std::size_t, TF_Status*))                            \
  X(OpKernelConstruction_Failure, void(Construction*, TF_Status*))                               \
  X(NumInputs, int(Context*))                                                                    \
  X(GetInput, void(Context*, int, TF_Tensor**, TF_Status*))                                      \
  X(AllocateOutput,                                                                              \
    TF_Tensor*(Context*, int, int, const std::int64_t*, int, std::size_t, TF_Status*))           \
  X(ForwardInputOrAllocateOutput,                                                                \
    TF_Tensor*(Context*, const int*, int, int, const std::int64_t*, int, int*, TF_Status*))      \
  X(OpKernelContext_Failure, void(Context*, TF_Status*))                                         \
  X(RunAsyncOpKernelDoneCallback, void(Done*))

}  // namespace roundel::compiled::tf
