#include "core/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/portable.hpp"

namespace fastbev::detail {
namespace {

constexpr long kMaxThreads = 256;

struct Batch {
  int64_t count;
  void (*task)(const void*, int64_t);
  const void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void drain() noexcept {
    try {
      for (int64_t index = next++; index < count; index = next++) task(context, index);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Batch& batch) {
    std::unique_lock<std::mutex> lock(mutex_);
    // A second caller works alone rather than wait behind the first.
    const bool helped = !busy_;
    if (helped) {
      start_workers();
      busy_ = true;
      open_ = &batch;
      ++generation_;
      wake_.notify_all();
    }
    lock.unlock();
    batch.drain();
    if (!helped) return;
    lock.lock();
    open_ = nullptr;
    finished_.wait(lock, [&] { return working_ == 0; });
    busy_ = false;
  }

 private:
  void start_workers() {
    if (started_) return;
    started_ = true;
    // Workers inherit this mask, which leaves signals to the application's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (int i = 1; i < thread_count(); ++i) std::thread([this] { work(); }).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Fewer workers give the same result.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void work() {
    uint64_t done = 0;
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      wake_.wait(lock, [&] { return open_ != nullptr && generation_ != done; });
      done = generation_;
      Batch* batch = open_;
      ++working_;
      lock.unlock();
      batch->drain();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, finished_;
  Batch* open_ = nullptr;
  uint64_t generation_ = 0;
  int working_ = 0;
  bool busy_ = false, started_ = false;
};

// Never destroyed, since workers outlive main. A forked child has no workers and may inherit a
// held lock, so it starts again in the same storage.
alignas(Pool) unsigned char pool_storage[sizeof(Pool)];

Pool* const pool = []() noexcept {
  pthread_atfork(nullptr, nullptr, [] { new (pool_storage) Pool; });
  return new (pool_storage) Pool;
}();

}  // namespace

int thread_count() {
  static const int count = [] {
    const char* setting = std::getenv("FASTBEV_THREADS");
    long threads = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
    cpu_set_t cores;
    if (threads < 1 && sched_getaffinity(0, sizeof cores, &cores) == 0) threads = CPU_COUNT(&cores);
    return static_cast<int>(clamp(threads, 1L, kMaxThreads));
  }();
  return count;
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  Batch batch{count, task, context};
  // The pool is null only for a caller that runs before this file's static initialisers.
  if (count > 1 && thread_count() > 1 && pool != nullptr) {
    pool->run(batch);
  } else {
    batch.drain();
  }
  if (batch.failure) std::rethrow_exception(batch.failure);
}

}  // namespace fastbev::detail
