// A persistent thread pool for work that lasts microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace tailrace {

// Each thread gets a contiguous share of the tasks, so that it streams through memory, and takes
// from the far end of the others' shares when its own is done. The caller waits for tasks, never
// for threads: one that has lost its core holds up at most the task in its hands.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Calls body(task, thread) for every task below `tasks`. The caller is thread 0.
  template <class Body>
  void run(int tasks, Body body) {
    if (tasks == 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](void* erased, int task, int thread) { (*static_cast<Body*>(erased))(task, thread); };
    dispatch(tasks);
  }

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // First task in the low half, end in the high half.
  };

  void dispatch(int tasks);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  void* body_ = nullptr;
  void (*call_)(void*, int, int) = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace tailrace
