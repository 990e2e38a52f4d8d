// Serves a model, or trains by looping over a step file, with ONNX Runtime's C++ API and no Python.
//
//   serve_and_train LIBRARY serve MODEL.onnx      INPUT...    prints each float32 output
//   serve_and_train LIBRARY train STEP.onnx STEPS INPUT...    prints each step's loss, then each weight
//
// LIBRARY is the file that ort_ops.library_path() names, or "-" to run without it.
// An INPUT is NAME=SHAPE=FILE, such as x=32x10=x.bin, where the file holds the raw elements.
#include <onnxruntime_cxx_api.h>

#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Tensors = std::map<std::string, Ort::Value>;
const std::string kNext = "next/";

ONNXTensorElementDataType input_type(const Ort::Session& session, const std::string& name) {
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t index = 0; index < names.size(); ++index) {
    if (names[index] == name) return session.GetInputTypeInfo(index).GetTensorTypeAndShapeInfo().GetElementType();
  }
  throw std::runtime_error("The model has no input '" + name + "'.");
}

void read_input(const Ort::Session& session, const std::string& argument, Tensors& inputs) {
  std::istringstream fields(argument);
  std::string name, sizes, path;
  if (!std::getline(fields, name, '=') || !std::getline(fields, sizes, '=') || !std::getline(fields, path)) {
    throw std::runtime_error("'" + argument + "' is not NAME=SHAPE=FILE.");
  }
  std::vector<int64_t> shape;
  std::istringstream each(sizes);
  for (std::string size; std::getline(each, size, 'x');) shape.push_back(std::stoll(size));
  Ort::Value tensor = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                                               input_type(session, name));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(tensor.GetTensorMutableRawData()), tensor.GetTensorSizeInBytes())) {
    throw std::runtime_error("'" + path + "' is missing, or too short for the shape " + sizes + ".");
  }
  inputs.insert_or_assign(name, std::move(tensor));
}

Tensors run(Ort::Session& session, const Tensors& inputs) {
  Ort::IoBinding binding(session);
  const Ort::MemoryInfo host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const std::vector<std::string> names = session.GetOutputNames();
  for (const auto& [name, tensor] : inputs) binding.BindInput(name.c_str(), tensor);
  for (const std::string& name : names) binding.BindOutput(name.c_str(), host);
  session.Run(Ort::RunOptions(), binding);
  std::vector<Ort::Value> values = binding.GetOutputValues();
  Tensors outputs;
  for (size_t index = 0; index < names.size(); ++index) outputs.emplace(names[index], std::move(values[index]));
  return outputs;
}

void print(const std::string& name, const Ort::Value& tensor) {
  const Ort::TensorTypeAndShapeInfo info = tensor.GetTensorTypeAndShapeInfo();
  if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) return;
  std::cout << name;
  for (size_t index = 0; index < info.GetElementCount(); ++index)
    std::cout << ' ' << tensor.GetTensorData<float>()[index];
  std::cout << '\n';
}

// The first run takes its state from the file's initializers, and each later one from the run before.
void train(Ort::Session& session, Tensors inputs, long steps) {
  for (long step = 1; step <= steps; ++step) {
    Tensors outputs = run(session, inputs);
    if (const double code = outputs.at("status").GetTensorData<double>()[0]; code != 0) {
      throw std::runtime_error("Step " + std::to_string(step) + " has status " + std::to_string(long(code)) + ".");
    }
    print("loss", outputs.at("loss"));
    for (auto& [name, tensor] : outputs) {
      if (name.rfind(kNext, 0) == 0) inputs.insert_or_assign(name.substr(kNext.size()), std::move(tensor));
    }
  }
  for (const auto& [name, tensor] : inputs) {
    if (name.rfind("weight/", 0) == 0) print(name, tensor);
  }
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const bool training = arguments.size() >= 4 && arguments[1] == "train";
  if (!training && (arguments.size() < 3 || arguments[1] != "serve")) {
    throw std::runtime_error("Usage: LIBRARY serve MODEL.onnx INPUT..., or LIBRARY train STEP.onnx STEPS INPUT...");
  }
  const Ort::Env environment(ORT_LOGGING_LEVEL_FATAL);
  Ort::SessionOptions options;
  if (arguments[0] != "-") options.RegisterCustomOpsLibrary(arguments[0].c_str());
  Ort::Session session(environment, arguments[2].c_str(), options);
  Tensors inputs;
  for (size_t index = training ? 4 : 3; index < arguments.size(); ++index)
    read_input(session, arguments[index], inputs);
  std::cout.precision(9);
  if (training) {
    train(session, std::move(inputs), std::stol(arguments[3]));
  } else {
    for (const auto& [name, tensor] : run(session, inputs)) print(name, tensor);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
