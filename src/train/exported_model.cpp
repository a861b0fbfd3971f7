#include "train/exported_model.h"

#include <fnmatch.h>

#include <set>

#include "io/atomic.h"
#include "io/checksum.h"
#include "io/json.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNoteFile = "turnout.json";

Json note_in(const Path& folder) {
  if (!fs::exists(folder / kNoteFile)) return Json::object();
  const Json note = Json::parse(InputFile(folder / kNoteFile).read_up_to(0, 8192), {}, false);
  return note.is_object() ? note : Json::object();
}

bool is_weights(const std::string& name) {
  const std::string rest = name.starts_with("adapter_") ? name.substr(name.find('_') + 1) : name;
  return rest == "model.safetensors" || rest == "model.safetensors.index.json" ||
         fnmatch("model-*-of-*.safetensors", rest.c_str(), 0) == 0;
}

// Of what each rank has summed.
std::string joint_checksum(Communicator& comm, FunctionRef<void(Checksum&)> add_own) {
  Checksum own, all;
  together(comm, "exporting", [&] { add_own(own); });
  for (const std::string& part : from_every_rank(comm, own.hex(), "exporting")) all.add(part);
  return all.hex();
}

// The ranks take the files in turn.
std::string checksum_of_files(Communicator& comm, const Path& folder) {
  return joint_checksum(comm, [&](Checksum& own) {
    for (Index i = 0; const Path& file : std::set<Path>(fs::directory_iterator(folder), {})) {
      if (is_weights(file.filename()) && i++ % comm.ranks() == comm.rank()) own.add_file(file);
    }
  });
}

// A piece at a time, because the host may have to download it.
void add_master(const Parameter& parameter, Checksum& checksum) {
  constexpr Index kPieceElements = Index{1} << 24;
  const Index elements = parameter.master.elements();
  std::vector<std::byte> room;
  for (Index first = 0; first == 0 || first < elements; first += kPieceElements) {
    const Tensor piece = parameter.on_host(
        parameter.master.slice(0, first, std::min(kPieceElements, elements - first)), room);
    checksum.add({piece.data<char>(), static_cast<std::size_t>(piece.bytes())});
  }
}

void carry_over(const Path& folder, const Path& staging) {
  if (!fs::is_directory(folder)) return;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_weights(name) || fs::exists(staging / name)) continue;
    fs::copy(entry, staging / name, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
  }
}

}  // namespace

void export_model(Communicator& comm, const Path& folder, const ModelSource& source,
                  const Parameters& parameters, Index step, DType dtype) {
  // The step is not enough, because going back to an earlier checkpoint repeats step numbers.
  const std::string weights = joint_checksum(comm, [&](Checksum& own) {
    for (const Parameter& parameter : parameters.all()) {
      if (!parameter.is_frozen) add_master(parameter, own);
    }
  });
  Json note = {{"step", step},
               {"dtype", name_of(dtype)},
               {"weights", weights},
               {"base", source.has_lora() ? source.base.name : ""}};
  const auto is_noted = [&] {
    const bool matches = made_together(comm, "exporting", [&] {
      const Json stored = comm.leads() ? note_in(folder) : Json::object();
      return std::ranges::all_of(note.items(), [&](const auto& item) {
        return stored.value(item.key(), Json()) == item.value();
      });
    });
    return on_any_rank(comm, matches, "exporting");
  };
  if (is_noted()) {
    note["files"] = checksum_of_files(comm, folder);
    if (is_noted()) return;
  }
  replace_folder(comm, folder, [&](const Path& staging) {
    source.write(comm, staging, parameters, dtype, WeightForm::exported);
    note["files"] = checksum_of_files(comm, staging);
    on_leader(comm, "exporting", [&] {
      write_file(staging / kNoteFile, format_json(note));
      carry_over(folder, staging);
    });
  });
}

Index exported_step(const Path& folder) {
  const Json step = note_in(folder).value("step", Json());
  return step.is_number_integer() ? step.get<Index>() : 0;
}

}  // namespace turnout
