#pragma once

#include <map>
#include <set>

#include "io/files.h"
#include "settings/table.h"

namespace turnout {

/// What makes a run the same run: the contents of its run.json.
struct RunRecord {
  static constexpr const char* kFile = "run.json";

  struct Change {
    Index after_step;
    std::string setting, from, to;
  };

  std::map<std::string, std::string> values;        // Each setting as text, defaults included.
  std::set<std::string> given;                      // The names that the user gave.
  std::map<std::string, std::string> fingerprints;  // Of the inputs, such as model and data.
  bool began_trained = false;                       // False if it began with random weights.
  std::vector<Change> changes;
  int rules = kLatestDataVersion;

  static RunRecord describe(const Settings& given, std::map<std::string, std::string> values);
  static RunRecord read(const Path& file);
  void write(const Path& file) const;

  /// `settings`, with the defaults that this run took made explicit. So a resume is not changed by
  /// a default that depends on `steps`, or that differs in a later release.
  Settings with_its_defaults(Settings settings) const;

  /// For a resume on as many ranks. Unless `settings` change the mesh or the pipeline, it adds the
  /// parts of the last layout that the planner does not choose.
  Settings with_its_layout(Settings settings) const;
  /// The layout and micro-batch that the run last had.
  LayoutChoice layout() const;
  void set_layout(const LayoutChoice& choice);
  /// Where it last ran, unless the record names no known device.
  std::optional<DeviceSetting> device() const;

  /// Refuses if either run was given that setting, and they differ in it.
  void require_same(const RunRecord& earlier, const std::string& name, const Path& out) const;
  /// Refuses what may not differ from `earlier`. Takes over its history, and returns what is new.
  std::vector<Change> continue_from(const RunRecord& earlier, Index step, const Path& out);
};

}  // namespace turnout
