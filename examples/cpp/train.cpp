// Trains a classifier by DP-SGD with only LibTorch. The model is a torch::nn or a TorchScript
// module.
//
// The accountant is in Python. Compute the noise multiplier beforehand:
//   torchlot budget --stream points 10000 --batch-size 250 --epochs 5 --epsilon 3
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/script.h>
#include <torch/torch.h>
#include <torchlot/torchlot.h>

#include <iostream>

namespace {

constexpr int64_t kExampleCount = 10'000;
constexpr double kExpectedBatchSize = 250;
constexpr int kEpochs = 5;
constexpr double kMaxGradNorm = 1;

// Synthetic points with 8 features. The label is the argmax of the first three.
class PointDataset : public torch::data::Dataset<PointDataset> {
 public:
  explicit PointDataset(int64_t count)
      : features(torch::randn({count, 8})), labels(features.slice(1, 0, 3).argmax(1)) {}

  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {features[row], labels[row]};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return labels.size(0); }

  torch::Tensor features;
  torch::Tensor labels;
};

struct Model {
  std::function<torch::Tensor(const torch::Tensor&)> forward;
  std::vector<torch::Tensor> parameters;
};

Model create_model() {
  torch::nn::Sequential layers(torch::nn::Linear(8, 32), torch::nn::Tanh(),
                               torch::nn::Linear(32, 3));
  return {[layers](const torch::Tensor& x) mutable { return layers->forward(x); },
          layers->parameters()};
}

Model load_model(const std::string& path) {
  // The graph optimizer would fuse the operators whose gradients clipping reads.
  torch::jit::setGraphExecutorOptimize(false);
  torch::jit::Module module = torch::jit::load(path);
  Model model{[module](const torch::Tensor& x) mutable { return module.forward({x}).toTensor(); },
              {}};
  for (const torch::Tensor& parameter : module.parameters()) {
    model.parameters.push_back(parameter);
  }
  return model;
}

void train_model(const Model& model, PointDataset points, double noise_multiplier) {
  const torchlot::PoissonSampler sampler(kExampleCount, kExpectedBatchSize);
  const auto loader = torch::data::make_data_loader(
      torchlot::masked(std::move(points).map(torch::data::transforms::Stack<>())), sampler, {});
  torchlot::ClippedGradSum clipped(model.parameters, kMaxGradNorm);
  torchlot::GaussianNoise noise;
  torch::optim::SGD optimizer(model.parameters, /*lr=*/1.0);

  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    for (const auto& batch : *loader) {
      const torch::Tensor losses = torch::cross_entropy_loss(
          model.forward(batch.data.data), batch.data.target, /*weight=*/{}, at::Reduction::None);
      clipped.add(losses, batch.mask);
      const std::vector<torch::Tensor> grads = clipped.take();
      // The divisor is the expected size, since the sampled batch size is private.
      noise.add_(grads, noise_multiplier * kMaxGradNorm, 1 / sampler.expected_batch_size());
      for (size_t i = 0; i < grads.size(); ++i) {
        model.parameters[i].mutable_grad() = grads[i];
      }
      optimizer.step();
    }
  }
  std::cout << "steps " << sampler.position() << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: train NOISE_MULTIPLIER [MODEL.pt]\n";
    return 2;
  }
  const Model model = argc == 3 ? load_model(argv[2]) : create_model();
  train_model(model, PointDataset(kExampleCount), std::stod(argv[1]));

  const PointDataset test_points(2000);
  const torch::Tensor is_correct =
      model.forward(test_points.features).argmax(1) == test_points.labels;
  std::cout << "accuracy " << is_correct.to(torch::kDouble).mean().item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
