#pragma once

#include "comm/collectives.h"
#include "io/files.h"

// Replacing files and folders so that a crash leaves the old one or the new one, never a mixture.
// Work in progress is named ".partial-NAME", beside its target.

namespace turnout {

void replace_file(const Path& path, std::string_view bytes);
void replace_file_by_copy(const Path& path, const Path& source);

/// Collective. `fill` runs on every rank, and writes and syncs files in the folder that it is
/// given.
void replace_folder(Communicator& comm, const Path& path, FunctionRef<void(const Path&)> fill);

/// For a folder that is absent or empty, and that no other process is creating. Whatever is put in
/// it meanwhile is kept.
void create_folder(const Path& path, FunctionRef<void(const Path&)> fill);

/// `wanted`, lengthened until nothing has that name.
Path unused_name(Path wanted);

void remove_folder(const Path& path);

/// Undoes what a crash left of the above, for the targets in `folder` whose names match the glob.
void recover_from_crash(const Path& folder, const std::string& targets);

}  // namespace turnout
