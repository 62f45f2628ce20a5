// Runs a saved model, which may call torchlot's operators: an AOTInductor package (.pt2) or a
// TorchScript module. The input and output files each hold a tuple of tensors, in the format of
// torch.save.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

std::vector<torch::Tensor> unpack_tensors(const c10::IValue& value) {
  if (value.isTensor()) {
    return {value.toTensor()};
  }
  std::vector<torch::Tensor> tensors;
  for (const c10::IValue& element : value.toTupleRef().elements()) {
    tensors.push_back(element.toTensor());
  }
  return tensors;
}

std::vector<torch::Tensor> read_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  return unpack_tensors(torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}));
}

void write_tensors(const std::string& path, const std::vector<torch::Tensor>& tensors) {
  const std::vector<char> bytes = torch::jit::pickle_save(
      c10::ivalue::Tuple::create(std::vector<c10::IValue>(tensors.begin(), tensors.end())));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), std::ssize(bytes)).flush(), "cannot write ", path);
}

std::vector<torch::Tensor> run_model(const std::string& model,
                                     const std::vector<torch::Tensor>& inputs) {
  const torch::NoGradGuard no_grad;
  if (model.ends_with(".pt2")) {
    return torch::inductor::AOTIModelPackageLoader(model).run(inputs);
  }
  return unpack_tensors(torch::jit::load(model).forward({inputs.begin(), inputs.end()}));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: predict MODEL.pt2|MODEL.pt INPUTS.pt OUTPUTS.pt\n";
    return 2;
  }
  write_tensors(argv[3], run_model(argv[1], read_tensors(argv[2])));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
