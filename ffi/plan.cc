#include "plan.h"

#include <stdexcept>
#include <string>

namespace jaxplay {
namespace {

void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(std::string("the launch plan is malformed: ") + otherwise);
}

bool Fits(int64_t offset, int64_t bytes, int64_t limit) {
  return offset >= 0 && bytes >= 0 && offset <= limit && bytes <= limit - offset;
}

class Parser {
 public:
  Parser(Words words, std::string_view blob) : words_(words), blob_(blob) {}

  LaunchPlan ReadPlan() {
    LaunchPlan plan{Word(), List(), {}};
    buffer_bytes_ = plan.buffer_bytes;
    for (int64_t steps = Word(); steps > 0; --steps) {
      const int64_t kind = Word();
      if (kind == 0) {
        plan.steps.emplace_back(Zero{Buffer()});
      } else if (kind == 1) {
        plan.steps.emplace_back(ReadLaunch());
      } else {
        Require(kind == 2, "a step is of an unknown kind");
        plan.steps.emplace_back(ReadTransform());
      }
    }
    Require(words_.empty(), "words follow its last step");
    return plan;
  }

 private:
  Words Take(int64_t count) {
    Require(Fits(0, count, words_.size()), "it ends early");
    const Words taken = words_.first(count);
    words_ = words_.subspan(count);
    return taken;
  }

  int64_t Word() { return Take(1)[0]; }
  Words List() { return Take(Word()); }

  std::string_view Bytes() {
    const int64_t offset = Word(), size = Word();
    Require(Fits(offset, size, blob_.size()), "a kernel lies outside the blob");
    return blob_.substr(offset, size);
  }

  int64_t Buffer() {
    const int64_t buffer = Word();
    Require(Fits(buffer, 1, buffer_bytes_.size()), "it names a buffer that the call lacks");
    return buffer;
  }

  Address ReadAddress() {
    const Address address{Buffer(), Word()};
    Require(Fits(address.offset, 0, buffer_bytes_[address.buffer]),
            "an address lies outside its buffer");
    return address;
  }

  int64_t PatchOffset(const Launch& launch, int64_t bytes) {
    const int64_t at = Word();
    Require(Fits(at, bytes, launch.arguments.size_bytes()) && at % bytes == 0,
            "a patch is misaligned or outside the arguments");
    return at;
  }

  TensorMap ReadTensorMap() {
    const TensorMap map{Word(), Word(), Word() != 0, Word() != 0, List(),
                        List(), List(), List(),      List(),      List()};
    const size_t rank = map.sizes.size();
    Require(rank >= (map.im2col ? 3 : 1) && rank <= 5, "a tensor map has an impossible rank");
    const size_t corners = map.im2col ? rank - 2 : 0;
    Require(map.strides.size() == rank - 1 && map.box.size() == (map.im2col ? 2 : rank) &&
                map.steps.size() == rank && map.lower_corner.size() == corners &&
                map.upper_corner.size() == corners,
            "a tensor map's lists do not match its rank");
    return map;
  }

  Launch ReadLaunch() {
    Launch launch{{{Word(), Word()}, Bytes(), Bytes()}, Word(), Word(), Word(), List(), {}, {}};
    for (int64_t count = Word(); count > 0; --count) {
      launch.pointers.push_back({PatchOffset(launch, sizeof(void*)), ReadAddress()});
    }
    for (int64_t count = Word(); count > 0; --count) {
      launch.tensor_maps.push_back(
          {PatchOffset(launch, kTensorMapBytes), ReadAddress(), ReadTensorMap()});
    }
    return launch;
  }

  Transform ReadTransform() {
    const Transform transform{Buffer(), Buffer(), Word() != 0, Word(), List()};
    const Words sizes = transform.sizes;
    Require(sizes.size() >= 1 && sizes.size() <= 3 && sizes.back() % 2 == 0,
            "a transform has an impossible shape");
    int64_t room = buffer_bytes_[transform.buffer] / sizeof(float);
    for (const int64_t& size : sizes) {
      Require(size >= 1 && size <= room, "a transform exceeds its buffer");
      room /= &size == &sizes.back() ? size + 2 : size;
    }
    Require(transform.signals >= 1 && transform.signals <= room, "a transform exceeds its buffer");
    return transform;
  }

  Words words_;
  std::string_view blob_;
  Words buffer_bytes_;
};

}  // namespace

LaunchPlan ParsePlan(Words words, std::string_view blob) { return Parser(words, blob).ReadPlan(); }

}  // namespace jaxplay
