// A plain Fourier transform in place of cuFFT, behind the real plan cache.
#include <atomic>
#include <complex>
#include <cstring>
#include <numbers>

#include "cufft_plan_cache.h"
#include "machine.h"

namespace emulator {
namespace {

using Complex = std::complex<double>;
using Signal = std::vector<Complex>;

std::atomic<int> plans_made, plans_alive;
std::atomic<bool> plans_busy;

// Splits off the smallest factor of the length, and recurses.
Signal Fourier(const Signal& signal, double sign) {
  const size_t length = signal.size();
  if (length == 1) return signal;
  size_t factor = 2;
  while (length % factor) ++factor;
  Signal result(length), part(length / factor);
  for (size_t first = 0; first < factor; ++first) {
    for (size_t i = 0; i < part.size(); ++i) part[i] = signal[first + i * factor];
    const Signal spectrum = Fourier(part, sign);
    const Complex turn = std::polar(1.0, sign * 2 * std::numbers::pi * first / length);
    Complex phase = 1;
    for (size_t k = 0; k < length; ++k, phase *= turn)
      result[k] += phase * spectrum[k % part.size()];
  }
  return result;
}

class PretendPlan {
 public:
  explicit PretendPlan(const jaxplay::FftShape& shape) : shape_(shape) {
    ++plans_made, ++plans_alive;
  }
  ~PretendPlan() { --plans_alive; }

  bool Busy() const { return plans_busy; }

  void Run(jaxplay::Buffer signals, jaxplay::Buffer work) {
    std::memset(work.data(), kPoison, work.size());
    const auto& sizes = shape_.sizes;
    const i64 bins = sizes.back() / 2 + 1;
    i64 lines = shape_.signals;
    for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) lines *= sizes[axis];
    const std::span spectra(reinterpret_cast<std::complex<float>*>(signals.data()), lines * bins);

    for (i64 line = 0; !shape_.inverse && line < lines; ++line) FromReal(&spectra[line * bins]);
    i64 stride = bins;
    for (int axis = sizes.size() - 2; axis >= 0; stride *= sizes[axis--]) {
      AlongAxis(spectra, sizes[axis], stride);
    }
    for (i64 line = 0; shape_.inverse && line < lines; ++line) ToReal(&spectra[line * bins]);
  }

 private:
  void FromReal(std::complex<float>* line) const {
    const float* real = reinterpret_cast<float*>(line);
    const Signal spectrum = Fourier(Signal(real, real + shape_.sizes.back()), -1);
    std::copy_n(spectrum.begin(), spectrum.size() / 2 + 1, line);
  }

  void ToReal(std::complex<float>* line) const {
    const size_t length = shape_.sizes.back();
    Signal spectrum(length);
    for (size_t k = 0; k < length; ++k) {
      spectrum[k] = 2 * k <= length ? line[k] : std::conj(line[length - k]);
    }
    std::ranges::transform(Fourier(spectrum, 1), reinterpret_cast<float*>(line),
                           [](Complex value) { return value.real(); });
  }

  void AlongAxis(std::span<std::complex<float>> spectra, i64 length, i64 stride) const {
    Signal signal(length);
    for (i64 line = 0; line < std::ssize(spectra) / length; ++line) {
      std::complex<float>* first = &spectra[line / stride * stride * length + line % stride];
      for (i64 i = 0; i < length; ++i) signal[i] = first[i * stride];
      signal = Fourier(signal, shape_.inverse ? 1 : -1);
      for (i64 i = 0; i < length; ++i) first[i * stride] = signal[i];
    }
  }

  jaxplay::FftShape shape_;
};

jaxplay::PlanCache<PretendPlan> plans;

}  // namespace

void RunTransform(const jaxplay::Transform& transform, jaxplay::Buffer signals,
                  jaxplay::Buffer work) {
  plans.Run(transform, signals, work);
}

// The extension's functions, for the one pretend device.
extern "C" int fft_plan_count(int) { return plans.Size(); }
extern "C" int fft_plan_limit(int) { return plans.MaxSize(); }
extern "C" void set_fft_plan_limit(int, int limit) { plans.SetMaxSize(limit); }
extern "C" void clear_fft_plans(int) { plans.Clear(); }

// What tests cannot see or arrange on a GPU.
extern "C" int fft_plans_made() { return plans_made; }
extern "C" int fft_plans_alive() { return plans_alive; }
extern "C" void set_fft_plans_busy(int busy) { plans_busy = busy; }

}  // namespace emulator
