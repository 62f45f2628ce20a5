// torch.classes.torchlot. An object is saved as its arguments and its position, so an unseeded one
// writes no key to the file, and generates a new key when it is loaded.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <algorithm>
#include <tuple>

#include "csrc/check.h"
#include "torch_ext/data/samplers.h"
#include "torch_ext/noise.h"

namespace torchlot {
namespace {

using c10::intrusive_ptr;
using c10::make_intrusive;
using torch::arg;
using OptionalInt = std::optional<int64_t>;

constexpr int64_t kStateFormat = 1;

// The format version, a position, and the constructor's arguments.
template <typename Arguments>
using State = std::tuple<int64_t, int64_t, Arguments>;

void validate_format(int64_t format) {
  check_argument(
      format == kStateFormat,
      "the saved object has format {}, and this release reads format {}: upgrade torchlot", format,
      kStateFormat);
}

std::optional<Key> make_optional_key(OptionalInt seed) {
  return seed ? std::optional(key_from_seed(*seed)) : std::nullopt;
}

// The members of Stream.
using StreamFields = std::tuple<int64_t, std::optional<double>, std::optional<double>, OptionalInt,
                                std::optional<std::string>>;
using StreamList = std::vector<StreamFields>;

struct ScriptStream : torch::CustomClassHolder {
  explicit ScriptStream(StreamFields values) : fields(std::move(values)) {}
  StreamFields fields;
};

StreamList parse_streams(const c10::IValue& streams) {
  if (streams.isInt()) {
    return {{streams.toInt(), {}, {}, {}, {}}};
  }
  const auto is_stream = [](const c10::IValue& element) {
    return element.type() == c10::getCustomClassType<intrusive_ptr<ScriptStream>>();
  };
  check_argument(
      streams.isList() && std::ranges::all_of(streams.toListRef(), is_stream),
      "streams is a {}: pass the dataset's size, or a list of torch.classes.torchlot.Stream",
      streams.type()->repr_str());
  StreamList list;
  for (const c10::IValue& stream : streams.toListRef()) {
    list.push_back(stream.toCustomClass<ScriptStream>()->fields);
  }
  return list;
}

std::vector<Stream> make_streams(const StreamList& list) {
  std::vector<Stream> streams;
  for (const StreamFields& fields : list) {
    streams.push_back(std::make_from_tuple<Stream>(fields));
  }
  return streams;
}

PoissonSampler make_poisson(const StreamList& streams, double expected_batch_size,
                            OptionalInt steps, OptionalInt max_batch_size, OptionalInt seed,
                            int64_t rank, int64_t world_size) {
  return {make_streams(streams),
          expected_batch_size,
          {.steps = steps,
           .max_batch_size = max_batch_size,
           .seed = make_optional_key(seed),
           .rank = rank,
           .world_size = world_size}};
}

StratifiedSampler make_stratified(const StreamList& streams, int64_t batch_size, OptionalInt steps,
                                  std::string method, OptionalInt shuffle_block_size, int64_t seed,
                                  int64_t rank, int64_t world_size) {
  return {make_streams(streams),
          batch_size,
          {.steps = steps,
           .method = std::move(method),
           .shuffle_block_size = shuffle_block_size,
           .seed = seed,
           .rank = rank,
           .world_size = world_size}};
}

template <auto kMake>
struct ScriptSampler;

template <typename SamplerType, typename... Settings,
          SamplerType (*kMake)(const StreamList&, Settings...)>
struct ScriptSampler<kMake> : torch::CustomClassHolder {
  using Arguments = std::tuple<StreamList, Settings...>;
  using Self = intrusive_ptr<ScriptSampler>;

  explicit ScriptSampler(Arguments values)
      : arguments(std::move(values)), sampler(std::apply(kMake, arguments)) {}
  ScriptSampler(const c10::IValue& streams, Settings... settings)
      : ScriptSampler(Arguments(parse_streams(streams), std::move(settings)...)) {}

  static torch::class_<ScriptSampler> define(torch::Library& library, const char* name,
                                             std::initializer_list<arg> names) {
    return library.class_<ScriptSampler>(name)
        .def(torch::init<c10::IValue, Settings...>(), "", names)
        .def("take", [](const Self& self) { return self->sampler.take(); })
        .def("batch", [](const Self& self, int64_t step) { return self->sampler.batch(step); }, "",
             {arg("step")})
        .def("position", [](const Self& self) { return self->sampler.position(); })
        .def("skip_to", [](const Self& self, int64_t position) { self->sampler.skip_to(position); },
             "", {arg("position")})
        .def("__len__", [](const Self& self) { return self->sampler.steps(); })
        .def_pickle(
            [](const Self& self) {
              return State<Arguments>(kStateFormat, self->sampler.position(), self->arguments);
            },
            [](State<Arguments> state) {
              auto& [format, position, saved_arguments] = state;
              validate_format(format);
              Self self = make_intrusive<ScriptSampler>(std::move(saved_arguments));
              self->sampler.skip_to(position);
              return self;
            });
  }

  Arguments arguments;
  SamplerType sampler;
};

struct ScriptNoise : torch::CustomClassHolder {
  using Self = intrusive_ptr<ScriptNoise>;
  using Words = std::vector<int64_t>;  // the seed's words; empty if unseeded

  explicit ScriptNoise(std::optional<Key> seed) : noise(seed) {}

  [[nodiscard]] State<Words> get_state() const {
    NoiseKeySequence keys = noise.get_key_sequence();
    const std::optional<Key>& seed = keys.seed();
    return {kStateFormat, keys.key_count(), seed ? Words(seed->begin(), seed->end()) : Words()};
  }

  static Self from_state(State<Words>&& state) {
    const auto& [format, call_count, words] = state;
    validate_format(format);
    std::optional<Key> seed;
    if (!words.empty()) {
      check_argument(
          words.size() == std::tuple_size_v<Key>,
          "the saved GaussianNoise has a seed of {} words, and is corrupt: save it again",
          words.size());
      std::ranges::copy(words, seed.emplace().begin());
    }
    Self self = make_intrusive<ScriptNoise>(seed);
    self->noise.skip_to(call_count);
    return self;
  }

  GaussianNoise noise;
};

void define_stream(torch::Library& library) {
  using Self = intrusive_ptr<ScriptStream>;
  library.class_<ScriptStream>("Stream")
      .def(torch::init([](int64_t size, std::optional<double> proportion,
                          std::optional<double> repeat, OptionalInt choose,
                          std::optional<std::string> name) {
             return make_intrusive<ScriptStream>(
                 StreamFields(size, proportion, repeat, choose, std::move(name)));
           }),
           "",
           {arg("size"), arg("proportion") = arg::none(), arg("repeat") = arg::none(),
            arg("choose") = arg::none(), arg("name") = arg::none()})
      .def_pickle(
          [](const Self& self) { return self->fields; },
          [](StreamFields fields) { return make_intrusive<ScriptStream>(std::move(fields)); });
}

void define_samplers(torch::Library& library) {
  using Poisson = ScriptSampler<make_poisson>;
  Poisson::define(library, "PoissonSampler",
                  {arg("streams"), arg("expected_batch_size"), arg("steps") = arg::none(),
                   arg("max_batch_size") = arg::none(), arg("seed") = arg::none(), arg("rank") = 0,
                   arg("world_size") = 1})
      .def("rates", [](const Poisson::Self& self) { return self->sampler.rates(); });
  ScriptSampler<make_stratified>::define(
      library, "StratifiedSampler",
      {arg("streams"), arg("batch_size"), arg("steps") = arg::none(), arg("method") = "stratified",
       arg("shuffle_block_size") = arg::none(), arg("seed") = 0, arg("rank") = 0,
       arg("world_size") = 1});
}

void define_noise(torch::Library& library) {
  using Self = ScriptNoise::Self;
  library.class_<ScriptNoise>("GaussianNoise")
      .def(torch::init([](OptionalInt seed) {
             return make_intrusive<ScriptNoise>(make_optional_key(seed));
           }),
           "", {arg("seed") = arg::none()})
      .def("add_",
           [](const Self& self, const std::vector<at::Tensor>& tensors, double stddev,
              double scale) {
             self->noise.add_(tensors, stddev, scale);
             return tensors;  // the tracer cannot record a method that returns nothing
           },
           "", {arg("tensors"), arg("std"), arg("scale") = 1.0})
      .def_pickle([](const Self& self) { return self->get_state(); },
                  [](State<ScriptNoise::Words> state) {
                    return ScriptNoise::from_state(std::move(state));
                  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  define_stream(library);
  define_samplers(library);
  define_noise(library);
}

}  // namespace torchlot
