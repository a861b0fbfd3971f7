#include "model/files/conversions.h"

#include "core/error.h"
#include "io/atomic.h"

namespace turnout {

void write_converted(const ModelSource& model, const Parameters& parameters,
                     const StoredWeights& source, const Destination& destination,
                     FunctionRef<StoredWeights::Reader(const Parameter&)> reader_of) {
  namespace fs = std::filesystem;
  const Path folder = (fs::weakly_canonical(fs::absolute(destination.folder)) / "").parent_path();
  require(!fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder)),
          "out: {} exists, and is not an empty folder; remove it, or choose another out",
          destination.folder.string());
  const DType dtype = destination.dtype.value_or(source.is_bf16() ? DType::bf16 : DType::f32);

  const Parameter* current = nullptr;
  StoredWeights::Reader reader;
  std::vector<StoredTensor> tensors =
      exported_tensors(parameters, *model.config.family, model.style);
  for (StoredTensor& tensor : tensors) {
    tensor.produce = [&, parameter = tensor.parameter](Index first, std::span<float> values) {
      if (std::exchange(current, parameter) != parameter) reader = reader_of(*parameter);
      reader(first, values);
    };
  }
  Communicator alone;
  replace_folder(alone, folder, [&](const Path& staging) {
    model.write_description(staging, dtype);
    write_tensor_files(alone, staging, kWeightsStem, tensors, dtype);
  });
}

}  // namespace turnout
