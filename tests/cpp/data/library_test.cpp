// The public C++ interface: the samplers in torch's loader, and saved modules.
#include <sys/wait.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/data.h>
#include <torch/script.h>
#include <torch/serialize.h>
#include <unistd.h>

#include <set>
#include <sstream>

#include "include/torchlot/torchlot.h"
#include "tests/cpp/catch.h"

namespace torchlot {
namespace {

// Each record is its own index.
struct IndexDataset : torch::data::datasets::Dataset<IndexDataset, int64_t> {
  explicit IndexDataset(size_t size) : record_count(size) {}
  int64_t get(size_t index) override { return static_cast<int64_t>(index); }
  [[nodiscard]] std::optional<size_t> size() const override { return record_count; }
  size_t record_count;
};

using Epoch = std::vector<Batch<std::vector<int64_t>>>;

Epoch load_epoch(size_t dataset_size, const Sampler& sampler,
                 const torch::data::DataLoaderOptions& options = {}) {
  const auto loader =
      torch::data::make_data_loader(masked(IndexDataset(dataset_size)), sampler, options);
  Epoch batches;
  for (const auto& batch : *loader) {
    batches.push_back(batch);
  }
  return batches;
}

at::Tensor get_sampled_rows(const Epoch::value_type& batch) {
  return at::tensor(batch.data).masked_select(batch.mask);
}

void copy_state(const Sampler& source, Sampler& target) {
  std::stringstream file;
  torch::serialize::OutputArchive output;
  source.save(output);
  output.save_to(file);
  torch::serialize::InputArchive input;
  input.load_from(file);
  target.load(input);
}

TEST_CASE("a loader yields each batch with its padding, mask and stream indices") {
  const size_t worker_count = GENERATE(0, 2);
  const PoissonSampler sampler({{.size = 300}, {.size = 100}}, 32, {.steps = 6});
  for (const int64_t first_step : {0, 6}) {
    const Epoch epoch =
        load_epoch(400, sampler, torch::data::DataLoaderOptions().workers(worker_count));
    REQUIRE(epoch.size() == 6);
    for (int64_t i = 0; i < 6; ++i) {
      CHECK(get_sampled_rows(epoch[i]).equal(sampler.batch(first_step + i)));
      CHECK(epoch[i].data.size() % 32 == 0);
      CHECK(epoch[i].stream.equal(at::tensor(epoch[i].data).ge(300).to(at::kLong)));
    }
  }
}

TEST_CASE("an empty batch consists of padding") {
  const Epoch epoch = load_epoch(10, PoissonSampler(10, 1e-12, {.steps = 3}),
                                 torch::data::DataLoaderOptions().drop_last(true));
  REQUIRE(epoch.size() == 3);
  CHECK(epoch[2].mask.equal(at::zeros({32}, at::kBool)));
}

TEST_CASE("stratified ranks partition an epoch without padding") {
  std::multiset<int64_t> seen;
  for (const int64_t rank : {0, 1}) {
    for (const auto& batch :
         load_epoch(40, StratifiedSampler(40, 8, {.rank = rank, .world_size = 2}))) {
      seen.insert(batch.data.begin(), batch.data.end());
    }
  }
  CHECK(seen.size() == 40);
  CHECK(std::set(seen.begin(), seen.end()).size() == 40);
}

TEST_CASE("a loaded sampler finishes the interrupted epoch, and never rewinds") {
  const PoissonOptions options{.steps = 5, .seed = key_from_seed(1)};
  PoissonSampler saved(100, 10, options);
  PoissonSampler resumed(100, 10, options);
  saved.skip_to(7);
  copy_state(saved, resumed);
  const Epoch epoch = load_epoch(100, resumed);
  REQUIRE(epoch.size() == 3);
  CHECK(get_sampled_rows(epoch[0]).equal(saved.batch(7)));
  copy_state(saved, resumed);
  CHECK(resumed.position() == 10);
}

TEST_CASE("a loader yields a full epoch after an abandoned one") {
  const StratifiedSampler sampler(40, 4);
  const auto loader = torch::data::make_data_loader(masked(IndexDataset(40)), sampler, {});
  CHECK(loader->begin()->data.size() == 4);
  const Epoch epoch = load_epoch(40, sampler);
  REQUIRE(epoch.size() == 10);
  CHECK(get_sampled_rows(epoch[0]).equal(sampler.batch(10)));
}

// Both archives were saved by torchlot 0.1.0 at position 7.
TEST_CASE("released archives load, and continue with the same batches") {
  const auto resume = [](Sampler sampler, const std::string& file_name) {
    torch::serialize::InputArchive archive;
    archive.load_from(FIXTURE_DIRECTORY "/" + file_name);
    sampler.load(archive);
    CHECK(sampler.position() == 7);
    return sampler.take();
  };
  const std::vector<Stream> streams{{.size = 200, .name = "web"}, {.size = 100}};
  CHECK(resume(PoissonSampler(streams, 12, {.seed = key_from_seed(-3)}), "poisson_format_1.pt")
            .equal(torch::tensor({107, 183, 193, 242})));
  CHECK(resume(StratifiedSampler(streams, 4, {.shuffle_block_size = 8, .seed = -3}),
               "stratified_format_1.pt")
            .equal(torch::tensor({57, 62, 298, 294})));
}

// Whether `action` throws PrivacyError in a forked process.
template <typename Action>
bool is_rejected_after_fork(const Action& action) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      action();
    } catch (const PrivacyError&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status));
  return WEXITSTATUS(status) == 1;
}

TEST_CASE("only a seeded PoissonSampler is rejected after a fork") {
  PoissonSampler seeded(100, 10, {.seed = key_from_seed(1)});
  CHECK(is_rejected_after_fork([&] { return seeded.take(); }));
  CHECK(is_rejected_after_fork([&] { return seeded.batch(3); }));
  CHECK(is_rejected_after_fork([&] { return load_epoch(100, seeded); }));
  CHECK(seeded.take().equal(seeded.batch(0)));

  PoissonSampler unseeded(100, 10);
  StratifiedSampler stratified(100, 10);
  CHECK_FALSE(is_rejected_after_fork([&] { return unseeded.take(); }));
  CHECK_FALSE(is_rejected_after_fork([&] { return stratified.take(); }));
}

TEST_CASE("an archive with reordered stream names is rejected") {
  const Stream web{.size = 50, .name = "web"};
  const Stream code{.size = 50, .name = "code"};
  PoissonSampler sampler({web, code}, 10);
  CHECK_THROWS_AS(copy_state(PoissonSampler({code, web}, 10), sampler), c10::ValueError);
  CHECK_NOTHROW(copy_state(PoissonSampler({web, {.size = 50}}, 10), sampler));
}

TEST_CASE("samplers reject incompatible archives, datasets and options") {
  StratifiedSampler sampler(100, 10);
  CHECK_THROWS_AS(copy_state(StratifiedSampler(100, 10, {.seed = 1}), sampler), c10::ValueError);
  CHECK_THROWS_AS(copy_state(PoissonSampler(100, 10), sampler), c10::ValueError);
  CHECK_THROWS_AS(load_epoch(101, sampler), c10::ValueError);
  CHECK_THROWS_AS(load_epoch(100, sampler, torch::data::DataLoaderOptions().batch_size(10)),
                  c10::ValueError);
  CHECK_THROWS_AS(PoissonSampler(100, 10, {.world_size = 2}), PrivacyError);
}

// Lets a script that is written in C++ name an operator's namespace.
struct OperatorResolver : torch::jit::Resolver {
  std::shared_ptr<torch::jit::SugaredValue> resolveValue(const std::string& name,
                                                         torch::jit::GraphFunction&,
                                                         const torch::jit::SourceRange&) override {
    return std::make_shared<torch::jit::BuiltinModule>(name);
  }
};

TEST_CASE("a saved module runs with its backward pass") {
  torch::jit::Module module("Pool");
  module.define(R"(
def forward(self, data: Tensor, offsets: Tensor):
    return torchlot.segment_reduce(data, offsets, "max")
)",
                std::make_shared<OperatorResolver>());
  std::stringstream file;
  module.save(file);
  const at::Tensor data = torch::tensor({1.0, 3.0, 2.0, 2.0}, torch::requires_grad());
  const at::Tensor pooled =
      torch::jit::load(file).forward({data, torch::tensor({0, 2, 4})}).toTensor();
  pooled.sum().backward();
  CHECK(pooled.equal(torch::tensor({3.0, 2.0})));
  CHECK(data.grad().equal(torch::tensor({0.0, 1.0, 0.5, 0.5})));
}

}  // namespace
}  // namespace torchlot
