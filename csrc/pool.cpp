#include "pool.h"

#include <chrono>

namespace tailrace {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the Python between two steps, so a helper sleeps only when the engine is idle.
constexpr auto kSpin = std::chrono::microseconds(1500);

// Spins until `ready`, giving way now and then to any thread that wants the core.
template <class Ready>
bool spin(Ready ready, Clock::duration limit) {
  for (Clock::time_point since{};;) {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    if (since == Clock::time_point{}) since = Clock::now();
    if (Clock::now() - since > limit) return false;
    std::this_thread::yield();
  }
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      helpers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::dispatch(int tasks) {
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (uint64_t thread = 0, count = threads(); thread < count; ++thread) {
    shares_[thread].range.store(tasks * thread / count | tasks * (thread + 1) / count << 32,
                                std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  drain(0);
  spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; }, Clock::duration::max());
}

// A claimed task keeps its round open, so body_ is valid from the claim until it is reported done.
void Pool::drain(int thread) {
  int finished = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<uint64_t>& share = shares_[(thread + i) % threads()].range;
    uint64_t range = share.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      const uint64_t rest = i == 0 ? range + 1 : range - (uint64_t(1) << 32);
      if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      call_(body_, i == 0 ? int(uint32_t(range)) : int(rest >> 32), thread);
      ++finished;
      range = rest;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!spin([&] { return round_.load(std::memory_order_relaxed) != seen; }, kSpin)) {
      round_.wait(seen);
    }
    seen = round_.load();
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace tailrace
