// One device's FFT plans: a bounded cache that drops the least recently used, for any thread.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "device.h"

namespace jaxplay {

inline constexpr size_t kDefaultMaxFftPlans = 256;

// All that a plan depends on.
struct FftShape {
  std::vector<int64_t> sizes;
  int64_t signals;
  bool inverse;
  size_t work_bytes;

  bool operator==(const FftShape&) const = default;
};

// An FftPlan is made from an FftShape, and has `Run` and `Busy`. Destroying one waits for its work,
// which a handler must not do. So a dropped plan is retired, and a later call destroys it once it
// is idle. Plans are made and destroyed outside the lock.
template <class FftPlan>
class PlanCache {
 public:
  template <class... Context>
  void Run(const Transform& transform, Buffer signals, Buffer work, Context... context) {
    const FftShape shape{{transform.sizes.begin(), transform.sizes.end()},
                         transform.signals,
                         transform.inverse,
                         work.size()};
    std::shared_ptr<FftPlan> plan = Find(shape);
    if (!plan) plan = Insert({shape, std::make_shared<FftPlan>(shape)});
    plan->Run(signals, work, context...);
    TakeRetired(/*busy_too=*/false);
  }

  size_t Size() {
    std::lock_guard lock(mutex_);
    return entries_.size();
  }

  size_t MaxSize() {
    std::lock_guard lock(mutex_);
    return max_size_;
  }

  // These two wait for the work of the plans that they drop.

  void SetMaxSize(size_t max_size) {
    {
      std::lock_guard lock(mutex_);
      max_size_ = max_size;
      Shrink(max_size);
    }
    TakeRetired(/*busy_too=*/true);
  }

  void Clear() {
    {
      std::lock_guard lock(mutex_);
      Shrink(0);
    }
    TakeRetired(/*busy_too=*/true);
  }

 private:
  struct Entry {
    FftShape shape;
    std::shared_ptr<FftPlan> plan;
  };
  using Entries = std::list<Entry>;

  std::shared_ptr<FftPlan> Find(const FftShape& shape) {
    std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, shape, &Entry::shape);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->plan;
  }

  std::shared_ptr<FftPlan> Insert(const Entry& entry) {
    std::lock_guard lock(mutex_);
    // Another thread may have made the same plan meanwhile.
    const bool known = std::ranges::find(entries_, entry.shape, &Entry::shape) != entries_.end();
    (known ? retired_ : entries_).push_front(entry);
    Shrink(max_size_);
    return entry.plan;
  }

  void Shrink(size_t size) {
    while (entries_.size() > size) retired_.splice(retired_.end(), entries_, --entries_.end());
  }

  // Leaves those that a thread is about to run.
  Entries TakeRetired(bool busy_too) {
    std::lock_guard lock(mutex_);
    Entries taken;
    for (auto next = retired_.begin(); next != retired_.end();) {
      const auto entry = next++;
      if (entry->plan.use_count() == 1 && (busy_too || !entry->plan->Busy())) {
        taken.splice(taken.end(), retired_, entry);
      }
    }
    return taken;
  }

  std::mutex mutex_;
  size_t max_size_ = kDefaultMaxFftPlans;
  Entries entries_;  // The most recently used first.
  Entries retired_;
};

}  // namespace jaxplay
