// Reads a call from XLA's foreign function interface (FFI).
//
// It uses the FFI's C header, which compiles several times faster than the C++ one. Only `backend.py` makes
// these calls, and it sees to their types and shapes.
#pragma once

#include "network.h"
#include "threads.h"

// The arrays of one FFI call. Under `vmap` each has leading axes, with an entry for each run.
class Call {
 public:
  Threads threads;

  explicit Call(const XLA_FFI_CallFrame* frame) : threads(frame), frame_(frame) {}

  // The only attribute of a call that computes a network.
  const Network& network() const {
    return *static_cast<const Network*>(static_cast<const XLA_FFI_Array*>(frame_->attrs.attrs[0])->data);
  }

  Index runs() const { return runs_; }

  Index arguments() const { return frame_->args.size; }
  Index results() const { return frame_->rets.size; }

  // Returns the number of elements in an argument, over all runs.
  Index size(int argument) const { return elements(frame_->args.args[argument]); }

  // Returns the length of an argument's axis, counted from the end: -1 is the last.
  Index length(int argument, int axis) const {
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(frame_->args.args[argument]);
    return buffer->dims[buffer->rank + axis];
  }

  // Returns one run's share of an argument, or null if it is empty.
  template <class Number = float>
  const Number* argument(int index, Index run) const {
    return share<Number>(frame_->args.args[index], run);
  }

  // Does the same for an argument of bytes or of floats.
  EncoderInput encoder_input(int index, Index run) const {
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(frame_->args.args[index]);
    if (buffer->dtype == XLA_FFI_DataType_U8) return {argument<uint8_t>(index, run), true};
    return {argument(index, run), false};
  }

  template <class Number = float>
  Number* result(int index, Index run) const {
    return share<Number>(frame_->rets.rets[index], run);
  }

 private:
  const XLA_FFI_CallFrame* frame_;
  // With a network, the first argument is a vector of its parameters. A call with none is one run.
  const Index runs_ = frame_->attrs.size ? size(0) / length(0, -1) : 1;

  [[gnu::noinline]] static Index elements(const void* erased) {
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(erased);
    Index count = 1;
    for (Index axis = 0; axis < buffer->rank; ++axis) count *= buffer->dims[axis];
    return count;
  }

  template <class Number>
  Number* share(const void* buffer, Index run) const {
    return static_cast<Number*>(share(buffer, run, sizeof(Number)));
  }

  [[gnu::noinline]] void* share(const void* buffer, Index run, Index element_bytes) const {
    const Index bytes = elements(buffer) / runs_ * element_bytes;
    return bytes ? static_cast<char*>(static_cast<const XLA_FFI_Buffer*>(buffer)->data) + run * bytes
                 : nullptr;
  }
};

// Answers XLA's question about the FFI's version, or else runs `kernel`.
[[gnu::noinline]] inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&)) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    const FlushToZero flush;
    Call call(frame);
    kernel(call);
    return nullptr;
  } catch (const std::bad_alloc&) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                    "The native kernels ran out of memory.",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}
