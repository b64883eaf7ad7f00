// Shares numbered tasks between the calling thread and XLA's thread pool.
//
// The caller takes tasks too, and waits only for tasks that another thread has begun. So a busy pool, or one
// with no other thread, slows a call down but cannot block it. A task's result must not depend on its thread.
#pragma once

#include <sched.h>

#include <atomic>
#include <new>

#include "simd.h"
#include "xla/ffi/api/c_api.h"

// While a FlushToZero lives, the thread treats subnormal floats as 0, as XLA does. They are slow, and if only
// some threads kept them, results would depend on which thread ran a task.
class FlushToZero {
 public:
  FlushToZero() : before_(read()) { write(before_ | kBits); }
  ~FlushToZero() { write(before_); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kBits = 0x8040;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(bits)); }
#else
  static constexpr uint64_t kBits = 1 << 24;
  static uint64_t read() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif
  const uint64_t before_;
};

// Waits a moment. After many attempts it offers the core to other threads, in case there are too few cores.
inline void wait_briefly(int attempts) {
  if (attempts > 256) {
    sched_yield();
  } else {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
}

// Refers to a lambda, so that the code which calls it is compiled only once.
template <class... Arguments>
class Callable {
 public:
  template <class Function>
  Callable(const Function& function)
      : function_(&function), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Function*>(erased))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

// What the caller and the workers share. The last of them to let go of it deletes it.
struct TaskQueue {
  // Claims are counted on through all loops of a call, so a worker that is late cannot make one too many.
  alignas(64) std::atomic<Index> claimed{0};
  std::atomic<Index> end{0};
  // The tasks that are left. The caller takes the first and workers the last, so that loops over the same
  // memory tend to give each piece of it to the same core.
  std::atomic<Index> front{0}, back{0};
  alignas(64) std::atomic<Index> finished{0};
  std::atomic<int> holders{1};
  std::atomic<bool> closed{false}, out_of_memory{false};
  // The present loop. It changes only while no task is claimed.
  const Callable<Index>* body = nullptr;

  // Returns whether there was a task to run.
  bool run_one(bool is_caller) {
    Index claims = claimed.load();
    do {
      if (claims >= end.load()) return false;
    } while (!claimed.compare_exchange_weak(claims, claims + 1));
    try {
      (*body)(is_caller ? front++ : --back);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    ++finished;
    return true;
  }

  void release() {
    if (--holders == 0) delete this;
  }

  // A worker stays for a while after a loop, since the next one follows sooner than a thread wakes up.
  static void work(void* shared) {
    constexpr int kPatience = 1024;  // attempts, which take a few hundred microseconds
    TaskQueue& queue = *static_cast<TaskQueue*>(shared);
    const FlushToZero flush;
    for (int attempts = 0; attempts < kPatience && !queue.closed;) {
      if (queue.run_one(false)) {
        attempts = 0;
      } else {
        wait_briefly(++attempts);
      }
    }
    queue.release();
  }
};

// The threads that one FFI call may use. By default that is the calling thread alone.
class Threads {
 public:
  Threads() = default;
  Threads(const Threads&) = delete;

  explicit Threads(const XLA_FFI_CallFrame* frame) : frame_(frame) {
    XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                            frame->ctx, &count_};
    if (failed(frame->api->XLA_FFI_ThreadPool_NumThreads(&args))) count_ = 1;  // the program has no pool
  }

  ~Threads() {
    if (!queue_) return;
    queue_->closed = true;
    queue_->release();
  }

  Index count() const { return count_; }

  // Calls `body(task)` for each task below `tasks`, on up to `most_threads`, and returns when all have ended.
  [[gnu::noinline]] void for_each(Index tasks, Index most_threads, Callable<Index> body) {
    const Index threads = smaller(smaller(tasks, most_threads), count_);
    if (threads <= 1) {
      for (Index task = 0; task < tasks; ++task) body(task);
      return;
    }
    if (!queue_) queue_ = new TaskQueue;
    TaskQueue& queue = *queue_;
    queue.front = 0, queue.back = tasks, queue.body = &body;
    queue.end += tasks;
    for (Index missing = threads - queue.holders; missing > 0; --missing) start_worker();
    while (queue.run_one(true)) {
    }
    for (int attempts = 0; queue.finished != queue.end; attempts += attempts < 1000) wait_briefly(attempts);
    if (queue.out_of_memory) throw std::bad_alloc();
  }

 private:
  const XLA_FFI_CallFrame* frame_ = nullptr;
  Index count_ = 1;
  TaskQueue* queue_ = nullptr;

  void start_worker() {
    ++queue_->holders;
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame_->ctx,
                                          TaskQueue::work, queue_};
    // Without the worker, the caller does its share.
    if (failed(frame_->api->XLA_FFI_ThreadPool_Schedule(&args))) --queue_->holders;
  }

  bool failed(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) frame_->api->XLA_FFI_Error_Destroy(&args);
    return error;
  }
};

// Returns how many threads so many multiply-adds can keep busy for longer than it takes to wake them.
constexpr Index threads_worth(Index multiply_adds) { return larger(multiply_adds / 500'000, 1); }
