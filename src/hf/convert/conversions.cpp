#include "hf/convert/conversions.h"

#include "io/atomic.h"

namespace turnout {

void Destination::create(FunctionRef<void(const Path&)> fill) const {
  namespace fs = std::filesystem;
  create_folder((fs::weakly_canonical(fs::absolute(folder)) / "").parent_path(),
                [&](const Path& staging) {
                  fill(staging);
                  // The user may have written their own card there meanwhile.
                  if (fs::exists(folder / kModelCard)) fs::remove(staging / kModelCard);
                });
}

void write_converted(const ModelSource& model, const Parameters& parameters,
                     const StoredWeights& source, const std::vector<std::string>& unused,
                     const Provenance& provenance, const Destination& destination,
                     const std::function<ValueReader(const Parameter&)>& reader_of) {
  const FileStyle& style = model.style;
  const StoredType type = destination.type.value_or(style.type);
  std::vector<StoredTensor> tensors = exported_tensors(parameters, model.config, style, type);
  produce_from(tensors, [](const Parameter&) { return true; }, reader_of);
  std::ranges::move(source.copies_of(unused), std::back_inserter(tensors));

  destination.create([&](const Path& staging) {
    Communicator alone;
    model.write_description(staging, type);
    write_model_card(staging, model.config, provenance, {});
    write_tensor_files(alone, staging, kWeightsStem, tensors, type);
    // The MTP layers' copies of the embedding may lag, which the note accounts for.
    if (!unused.empty()) write_file(staging / kResultNote, "{}\n");
    source.require_unchanged();
  });
}

}  // namespace turnout
